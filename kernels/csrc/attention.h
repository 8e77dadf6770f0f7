// FlashAttention over paged keys: tiled, with an online softmax and a key range for each row.
//
// Key blocks start at fixed multiples of kKeyBlock, and a masked key has a weight of exactly zero.
// So a row's bits depend on its own keys alone: not on its neighbours, the chunk or the page size.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace tectum {
namespace {

constexpr Index kKeyBlock = 512;
constexpr Index kBlockGroups = kKeyBlock / kKeyGroup;
// The queries of one task, which take turns at each key block while it is in the cache.
constexpr Index kTaskQueries = 16 * kTileRows;

// Where the groups of one key block lie, for one head of one sequence.
template <class T>
struct KeyBlock {
  Index start;
  const T* keys[kBlockGroups];
  const T* values[kBlockGroups];
};

// One head of one row, with its softmax so far.
template <class T>
struct Query {
  Index first_key, end_key;
  T* out;
  float peak;
  Vec weight_sums;
};

template <int Rows, int Vectors, class T>
[[gnu::noinline]] void score_keys(const T* queries, Index head_size, const KeyBlock<T>& block,
                                  Index first, float* scores) {
  const T* columns[Vectors];
  for (int v = 0; v < Vectors; ++v) {
    const Index key = first + v * kLanes;
    columns[v] = block.keys[key / kKeyGroup] + key % kKeyGroup * kDepth<T>;
  }
  Tile<Rows, Vectors> tile;
  tile.clear();
  tile.multiply(queries, kMaxHeadSize, columns, kKeyGroup * kDepth<T>, head_size / kDepth<T>);
  tile.store_to(scores + first, kKeyBlock);
}

template <class T>
void mask_scores(const Query<T>& query, Index start, Index keys, float* scores) {
  const int first = query.first_key - start, end = query.end_key - start;
  for (int i = first > 0 || end < 0 ? 0 : end / kLanes * kLanes; i < keys; i += kLanes) {
    const Ints key = lane_numbers() + i;
    store(scores + i, (key >= first) & (key < end) ? load(scores + i) : splat(-__builtin_inff()));
  }
}

// Turns scores into weights, and gives the factor by which each row's earlier blocks count less.
// The rows advance side by side, so that one's arithmetic hides another's latency.
template <int Rows, class T>
[[gnu::noinline]] void soften(Query<T>* queries, Index keys, float scale,
                              const float (&scores)[Rows][kKeyBlock], T (&weights)[Rows][kKeyBlock],
                              float (&decay)[Rows]) {
  Tile<Rows, 1> peaks, offsets, totals;
  peaks.each([&](int r, int, Vec& peak) { peak = splat(queries[r].peak); });
  for (Index i = 0; i < keys; i += kLanes) {
    peaks.each([&](int r, int, Vec& peak) { peak = maximum(peak, load(scores[r] + i)); });
  }
  totals.each([&](int r, int, Vec& total) {
    const float peak = max_lane(peaks.sums[r][0]);
    decay[r] = exp2<float>(splat((queries[r].peak - peak) * scale))[0];
    queries[r].peak = peak;
    offsets.sums[r][0] = splat(-peak * scale);
    total = queries[r].weight_sums * decay[r];
  });
  for (Index i = 0; i < keys; i += kLanes) {
    totals.each([&](int r, int, Vec& total) {
      const Vec weight =
          exp2<T>(multiply_add(load(scores[r] + i), splat(scale), offsets.sums[r][0]));
      total += weight;
      store(weights[r] + i, weight);
    });
  }
  totals.each([&](int r, int, Vec& total) { queries[r].weight_sums = total; });
}

template <int Rows, int Vectors, class T>
[[gnu::noinline]] void add_values(const T* weights, const float* decay, const KeyBlock<T>& block,
                                  Index keys, Index width, Index first, float* sums) {
  Tile<Rows, Vectors> tile;
  tile.each([&](int r, int v, Vec& sum) {
    sum = load(sums + r * kMaxHeadSize + first + v * kLanes) * decay[r];
  });
  for (Index key = 0; key < keys; key += kKeyGroup) {
    const T* columns[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      columns[v] = block.values[key / kKeyGroup] + (first + v * kLanes) * kDepth<T>;
    }
    tile.multiply(weights + key, kKeyBlock, columns, width * kDepth<T>,
                  ceil_div(lesser(kKeyGroup, keys - key), kDepth<T>));
  }
  tile.store_to(sums + first, kMaxHeadSize);
}

template <int Rows, class T>
void attend_block(const AttentionArgs<T>& args, const KeyBlock<T>& block, Query<T>* queries,
                  const T* vectors, float* sums) {
  Index keys = 0;
  for (int r = 0; r < Rows; ++r) keys = greater(keys, queries[r].end_key - block.start);
  keys = lesser(keys, kKeyBlock);
  if (keys == 0) return;

  constexpr Index kTileWidth = kTileVectors * kLanes;
  const Index head_size = args.pages.head_size;
  alignas(64) float scores[Rows][kKeyBlock];
  alignas(64) T weights[Rows][kKeyBlock];
  float decay[Rows];
  for (Index key = 0; key < keys; key += kTileWidth) {
    with_size<kTileVectors>(ceil_div(keys - key, kLanes), [&]<int Vectors>() {
      score_keys<Rows, Vectors>(vectors, head_size, block, key, scores[0]);
    });
  }
  for (int r = 0; r < Rows; ++r) {
    mask_scores(queries[r], block.start, round_up(keys, kLanes), scores[r]);
  }
  soften(queries, keys, args.scale * kLog2E, scores, weights, decay);
  for (Index i = 0; i < head_size; i += kTileWidth) {
    with_size<kTileVectors>(ceil_div(head_size - i, kLanes), [&]<int Vectors>() {
      add_values<Rows, Vectors>(weights[0], decay, block, keys, args.pages.padded_head_size(), i,
                                sums);
    });
  }
}

template <class T>
KeyBlock<T> find_block(const Pages<T>& pages, const std::int32_t* table, Index head, Index start,
                       Index end) {
  KeyBlock<T> block;
  block.start = start;
  for (Index key = start, i = 0; key < end && i < kBlockGroups; key += kKeyGroup, ++i) {
    const Index slot = table[key / pages.page_size] * pages.page_size + key % pages.page_size;
    block.keys[i] = pages.keys.row(head) + slot / kKeyGroup * pages.group_elements();
    block.values[i] = pages.values.row(head) + slot / kKeyGroup * pages.group_elements();
  }
  return block;
}

// A decode reads each key once, from pages too short for the processor to see them coming.
template <class T>
void prefetch(const KeyBlock<T>& block, Index end, Index group_elements) {
  for (const T* const* groups : {block.keys, block.values}) {
    for (Index group = 0; group < lesser(kBlockGroups, ceil_div(end - block.start, kKeyGroup));
         ++group) {
      for (Index i = 0; i < group_elements; i += 64 / sizeof(T))
        __builtin_prefetch(groups[group] + i, 0, 2);
    }
  }
}

// The query heads that share a key head are numbered together: row * sharing + head in the group.
template <class T>
void attend(const AttentionArgs<T>& args, Index sequence, Index key_head, Index sharing,
            Index first, Index count) {
  const Index head_size = args.pages.head_size;
  Query<T> queries[kTaskQueries];
  alignas(64) T vectors[kTaskQueries][kMaxHeadSize];
  alignas(64) float sums[kTaskQueries][kMaxHeadSize];
  for (Index i = 0; i < count; ++i) {
    const Index row = (first + i) / sharing;
    const Index column = (key_head * sharing + (first + i) % sharing) * head_size;
    // A finite peak keeps (old peak - new peak) a number while every key so far is masked.
    queries[i] = {0, 0, args.out.row(row) + column, -1e30f, Vec{}};
    std::memcpy(vectors[i], args.queries.row(row) + column, head_size * sizeof(T));
    std::memset(sums[i], 0, args.pages.padded_head_size() * sizeof(float));
  }

  for (Index set = 0; set < args.key_sets(); ++set) {
    Index first_key = INT32_MAX, end_key = 0;
    for (Index i = 0; i < count; ++i) {
      const std::int32_t* range = args.key_ranges.row((first + i) / sharing) + 2 * set;
      first_key = lesser(first_key, queries[i].first_key = range[0]);
      end_key = greater(end_key, queries[i].end_key = range[1]);
    }
    const std::int32_t* table = args.page_table.row(sequence * args.key_sets() + set);
    for (Index start = first_key / kKeyBlock * kKeyBlock; start < end_key; start += kKeyBlock) {
      const auto block = find_block(args.pages, table, key_head, start, end_key);
      if (count <= 2 * kTileRows) prefetch(block, end_key, args.pages.group_elements());
      for (Index i = 0; i < count; i += kTileRows) {
        with_size<kTileRows>(count - i, [&]<int Rows>() {
          attend_block<Rows>(args, block, queries + i, vectors[i], sums[i]);
        });
      }
    }
  }

  for (Index i = 0; i < count; ++i) {
    const float total = sum_lanes(queries[i].weight_sums), share = 1.0f / total;
    for (Index j = 0; j < head_size; j += kLanes) {
      store(queries[i].out + j, total != 0 ? load(sums[i] + j) * share : Vec{}, head_size - j);
    }
  }
}

template <class T>
void attention(const AttentionArgs<T>& args) {
  const Index key_heads = args.pages.keys.rows, sequences = args.sequences();
  const Index sharing = args.queries.cols / args.pages.head_size / key_heads;
  const std::int32_t* starts = args.row_starts.data;
  const auto blocks_of = [&](Index sequence) {
    return ceil_div((starts[sequence + 1] - starts[sequence]) * sharing, kTaskQueries);
  };
  Index blocks = 0;
  for (Index sequence = 0; sequence < sequences; ++sequence) blocks += blocks_of(sequence);

  parallel_for(key_heads * blocks, [&](Index task) {
    Index sequence = 0, block = task % blocks;
    while (block >= blocks_of(sequence)) block -= blocks_of(sequence++);
    const Index first = starts[sequence] * sharing + block * kTaskQueries;
    const Index count = lesser(kTaskQueries, starts[sequence + 1] * sharing - first);
    attend(args, sequence, task / blocks, sharing, first, count);
  });
}

}  // namespace
}  // namespace tectum
