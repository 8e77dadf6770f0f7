// Finds a part of a recurrent state, which is scattered over the cache's blocks.
#pragma once

#include "vector_math.h"

namespace tectum {
namespace {

// The `count` floats from `first` on of one kernel's part of one sequence's state.
class StatePart {
 public:
  StatePart(const States& states, Index sequence, Index first, Index count)
      : states_(states),
        source_(states.sources.row(sequence)),
        target_(states.targets.row(sequence)),
        start_(states.offset + first),
        count_(count) {}

  void read(float* to) const {
    if (source_[0] == kNoState) {
      std::memset(to, 0, count_ * sizeof(float));
      return;
    }
    for_each_page([&](Index done, Index floats) {
      std::memcpy(to + done, address(source_, done), floats * sizeof(float));
    });
  }

  void write(const float* from) const {
    if (target_[0] == kNoState) return;
    for_each_page([&](Index done, Index floats) {
      std::memcpy(address(target_, done), from + done, floats * sizeof(float));
    });
  }

  // The part where it lies, so that it need not be copied. Null unless there is such a state, and
  // the part is in one page and starts a cache line.
  const float* source_in_place() const { return in_place(source_); }
  float* target_in_place() const { return in_place(target_); }

 private:
  float* in_place(const std::int32_t* table) const {
    if (table[0] == kNoState || left_in_page(0) < count_) return nullptr;
    float* start = address(table, 0);
    return reinterpret_cast<std::uintptr_t>(start) % 64 == 0 ? start : nullptr;
  }

  float* address(const std::int32_t* table, Index i) const {
    const Index page = (start_ + i) / states_.page_size, within = (start_ + i) % states_.page_size;
    const Index block = table[page / states_.memory.rows];
    return states_.memory.row(page % states_.memory.rows) + block * states_.page_size + within;
  }

  Index left_in_page(Index i) const { return states_.page_size - (start_ + i) % states_.page_size; }

  // Calls visit(floats before it, floats in it) for each page that holds some of the part.
  template <class Visit>
  void for_each_page(const Visit& visit) const {
    for (Index done = 0; done < count_;) {
      const Index floats = min(count_ - done, left_in_page(done));
      visit(done, floats);
      done += floats;
    }
  }

  const States& states_;
  const std::int32_t *source_, *target_;
  Index start_, count_;
};

}  // namespace
}  // namespace tectum
