// Stores new keys and values in the layout that ops.h gives for Pages.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace tectum {
namespace {

template <class T>
void write_head(const CacheWriteArgs<T>& args, Index head) {
  const Pages<T>& pages = args.pages;
  const Index size = pages.head_size;
  for (Index row = 0; row < args.keys.rows; ++row) {
    const Index slot = args.slots.data[row], place = slot % kKeyGroup;
    const Index group = slot / kKeyGroup * pages.group_elements();

    const T* key = args.keys.row(row) + head * size;
    T* keys = pages.keys.row(head) + group + place * kDepth<T>;
    for (Index i = 0; i < size; i += kDepth<T>) std::memcpy(keys + i * kKeyGroup, key + i, 4);

    const T* __restrict value = args.values.row(row) + head * size;
    T* __restrict values =
        pages.values.row(head) + group + (place - place % kDepth<T>)*pages.padded_head_size();
    if constexpr (kDepth<T> == 1) {
      std::memcpy(values, value, size * sizeof(T));
    } else if (place % 2 == 0) {
      // Slots are multiplied in pairs. A NaN left in the next one would survive a weight of zero.
      for (Index i = 0; i < size; ++i) {
        values[2 * i].bits = value[i].bits;
        values[2 * i + 1].bits = 0;
      }
    } else {
      for (Index i = 0; i < size; ++i) values[2 * i + 1].bits = value[i].bits;
    }
  }
}

template <class T>
void write_cache(const CacheWriteArgs<T>& args) {
  constexpr Index kRowsWorthThreads = 32;
  const Index heads = args.pages.keys.rows;
  if (args.keys.rows < kRowsWorthThreads) {
    for (Index head = 0; head < heads; ++head) write_head(args, head);
  } else {
    parallel_for(heads, [&](Index head) { write_head(args, head); });
  }
}

}  // namespace
}  // namespace tectum
