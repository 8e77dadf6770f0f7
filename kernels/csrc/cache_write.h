// Stores new keys and values in the KV cache at their slot_mapping, like vLLM's reshape_and_cache.
// ops.h describes the layout, at Pages.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace tectum {
namespace {

template <class T>
void write_row(const CacheWriteArgs<T>& args, Index row, Index head) {
  const Pages<T>& pages = args.pages;
  const Index size = pages.head_size;
  const Index slot = args.slot_mapping.data[row], place = slot % kKeyGroup;
  const Index group = slot / kKeyGroup * pages.group_elements();

  const T* key = args.keys.row(row) + head * size;
  T* keys = pages.keys.row(head) + group + place * kDepth<T>;
  for (Index i = 0; i < size; i += kDepth<T>) std::memcpy(keys + i * kKeyGroup, key + i, 4);

  const T* value = args.values.row(row) + head * size;
  const Index first_of_pair = place - place % kDepth<T>;
  T* values = pages.values.row(head) + group + first_of_pair * pages.padded_head_size();
  if constexpr (kDepth<T> == 1) {
    std::memcpy(values, value, size * sizeof(T));
  } else {
    // bfloat16 values are multiplied two slots at a time. A stale NaN in the unwritten second slot
    // would survive a probability of zero, so writing the first slot also clears the second.
    for (Index i = 0; i < size; i += kLanes) {
      const Words high = (Words)load(value + i, size - i);
      Words pairs = high >> 16;
      if (place != first_of_pair) {
        std::memcpy(&pairs, values + 2 * i, sizeof pairs);
        pairs = (pairs & 0xFFFFu) | high;
      }
      std::memcpy(values + 2 * i, &pairs, sizeof pairs);
    }
  }
}

template <class T>
void write_row(const CacheWriteArgs<T, Fp8>& args, Index row, Index head) {
  const Pages<Fp8>& pages = args.pages;
  const Index size = pages.head_size;
  const Index slot = args.slot_mapping.data[row], place = slot % kKeyGroup;
  const Index group = slot / kKeyGroup * pages.group_elements();
  Fp8 key[kMaxHeadSize];
  Fp8* value = pages.values.row(head) + group + place * pages.padded_head_size();
  for (Index i = 0; i < size; i += kLanes) {
    store(key + i, load(args.keys.row(row) + head * size + i, size - i));
    store(value + i, load(args.values.row(row) + head * size + i, size - i));
  }
  Fp8* keys = pages.keys.row(head) + group + place;
  for (Index i = 0; i < size; ++i) keys[i * kKeyGroup] = key[i];
}

template <class T, class Stored>
void write_cache(const CacheWriteArgs<T, Stored>& args) {
  constexpr Index kTaskRows = 128;
  const Index rows = args.keys.rows;
  // A task never begins on the second slot of a pair: the two must be written in order.
  const auto boundary = [&](Index task) {
    Index row = min(rows, task * kTaskRows);
    while (task > 0 && row < rows && args.slot_mapping.data[row] % 2) ++row;
    return row;
  };
  parallel_for(ceil_div(rows, kTaskRows), [&](Index task) {
    const Index end = boundary(task + 1);
    for (Index first = boundary(task); first < end; first += kKeyGroup) {
      // A group's worth of rows stays in the processor's cache while each head takes its part.
      for (Index head = 0; head < args.pages.keys.rows; ++head) {
        for (Index row = first; row < min(end, first + kKeyGroup); ++row) {
          write_row(args, row, head);
        }
      }
    }
  });
}

}  // namespace
}  // namespace tectum
