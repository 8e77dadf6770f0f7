// Copies between a recurrent state, which is scattered over the cache's blocks, and plain memory.
#pragma once

#include "vector_math.h"

namespace tectum {
namespace {

// The `count` floats from `first` on of one kernel's part of one sequence's state.
struct StatePart {
  const States& states;
  Index sequence, first, count;

  void read(float* to) const {
    const std::int32_t* source = states.sources.row(sequence);
    if (source[0] == kNoState) {
      std::memset(to, 0, count * sizeof(float));
      return;
    }
    for_each_page(source, [&](const float* page, Index done, Index floats) {
      std::memcpy(to + done, page, floats * sizeof(float));
    });
  }

  void write(const float* from) const {
    const std::int32_t* target = states.targets.row(sequence);
    if (target[0] == kNoState) return;
    for_each_page(target, [&](float* page, Index done, Index floats) {
      std::memcpy(page, from + done, floats * sizeof(float));
    });
  }

  // Calls visit(address, floats before it, floats there) for each page that holds some of the part.
  template <class Visit>
  void for_each_page(const std::int32_t* table, const Visit& visit) const {
    const Index page_size = states.page_size, block_pages = states.memory.rows;
    for (Index done = 0; done < count;) {
      const Index place = states.offset + first + done;
      const Index page = place / page_size, within = place % page_size;
      const Index floats = min(count - done, page_size - within);
      visit(states.memory.row(page % block_pages) + table[page / block_pages] * page_size + within,
            done, floats);
      done += floats;
    }
  }
};

}  // namespace
}  // namespace tectum
