// FlashAttention over the paged KV cache: tiled, with an online softmax and a key range for each
// row.
//
// Key blocks end at fixed multiples of kKeyBlock, and a masked key has a weight of exactly zero.
// So a row's bits depend on its own keys alone: not on its neighbours, the chunk or the page size.
#pragma once

#include "thread_memory.h"
#include "thread_pool.h"
#include "tile.h"

namespace tectum {
namespace {

constexpr Index kKeyBlock = 512;
constexpr Index kBlockGroups = kKeyBlock / kKeyGroup;
// The most queries of one task. All of them read a key block while it is in the processor's cache.
constexpr Index kTaskQueries = 44 * kTileRows;
constexpr Index kQueriesWorthWidening = 6 * kTileRows;
// The cache line of padding keeps the rows of a register tile from evicting each other.
constexpr Index kQueryStride = kMaxHeadSize + kLineFloats;

// The type whose arithmetic attention uses. An FP8 cache is multiplied as float in any model.
template <class Stored>
using Computed = std::conditional_t<std::is_same_v<Stored, Fp8>, float, Stored>;

// Where the groups of one key block lie, for one head of one sequence. A key block is a tile of
// FlashAttention's loop, and spans many pages of the KV cache.
template <class T>
struct KeyBlock {
  Index start, groups;
  const T* keys[kBlockGroups];
  const T* values[kBlockGroups];
};

// One head of one row, with the state of its online softmax.
struct QueryState {
  Index first_key, end_key;
  float running_max;
  Vec running_sum;  // The softmax's denominator, as a partial sum in each lane.
};

// scores = Q @ K.T, for one register tile.
//
// A decode step reads each key only once, and pages are too short for the hardware prefetcher to
// follow. So with `fetches`, the next tile's keys and this tile's values are fetched meanwhile.
template <int Rows, int Vectors, class T>
[[gnu::noinline]] void compute_scores(const Operand<Computed<T>>* queries, Index head_size,
                                      const KeyBlock<T>& block, Index first, bool fetches,
                                      float* scores) {
  const T* columns[Vectors];
  for (int v = 0; v < Vectors; ++v) {
    const Index key = first + v * kLanes;
    columns[v] = block.keys[key / kKeyGroup] + key % kKeyGroup * kDepth<T>;
  }
  Tile<Rows, Vectors> tile;
  tile.clear();
  constexpr Index kLine = kKeyGroup * kDepth<T>;  // What one step reads of a group.
  constexpr Index kStepsPerCacheLine = kLineBytes / (kLine * sizeof(T));
  constexpr Index kGroups = ceil_div(Vectors * kLanes, kKeyGroup);
  constexpr Index kFetchedSteps = 8 * kStepsPerCacheLine;
  const Index steps = head_size / kDepth<T>, part = fetches ? kFetchedSteps : steps;
  for (Index step = 0; step < steps; step += part) {
    for (Index i = 0; fetches && i < kGroups; ++i) {
      const Index group = first / kKeyGroup + i, later = min(group + kGroups, block.groups - 1);
      for (Index line = step; line < step + kFetchedSteps; line += kStepsPerCacheLine) {
        __builtin_prefetch(block.keys[later] + line * kLine, 0, 2);
        __builtin_prefetch(block.values[group] + line * kLine, 0, 2);
      }
    }
    tile.multiply(queries + step * kDepth<T>, kQueryStride, columns, kLine,
                  min(part, steps - step));
    for (const T*& column : columns) column += part * kLine;
  }
  tile.store_to(scores + first, kKeyBlock);
}

// A task's queries, and how their scores are computed. attention_int8.h has the other way.
template <class T, class Stored>
class FloatScores {
 public:
  FloatScores(const AttentionArgs<T, Stored>& args, Index /*sequence*/, Index /*kv_head*/)
      : head_size_(args.pages.head_size) {}

  void set_query(Index index, const T* query) {
    copy_as_operand(query, head_size_, queries_.rows[index]);
  }

  void set_keys(const KeyBlock<Stored>&) {}

  template <int Rows, int Vectors, class Block>
  void compute(const Block& block, Index query, Index first, bool fetches, float* scores) const {
    compute_scores<Rows, Vectors>(queries_.rows[query], head_size_, block, first, fetches, scores);
  }

 private:
  struct alignas(64) Queries {
    Operand<Computed<Stored>> rows[kTaskQueries][kQueryStride];
  };

  Queries& queries_ = thread_memory<Queries>();
  const Index head_size_;
};

// Sets the scores of keys outside the query's range to minus infinity.
inline void mask_scores(const QueryState& query, Index start, Index keys, float* scores) {
  const int first = query.first_key - start, end = query.end_key - start;
  // When the range covers the block's start, only the keys from its end on can need a mask.
  const int first_masked = first > 0 || end < 0 ? 0 : end / kLanes * kLanes;
  for (int i = first_masked; i < keys; i += kLanes) {
    const Ints key = lane_numbers() + i;
    store(scores + i, (key >= first) & (key < end) ? load(scores + i) : splat(-__builtin_inff()));
  }
}

// One block of the online softmax. It turns scores into unnormalized probabilities, and gives the
// factor that rescales each row's earlier blocks to its new running maximum. The rows advance side
// by side, so that one's arithmetic hides another's latency.
template <int Rows, class T>
[[gnu::noinline]] void online_softmax(QueryState* queries, Index keys, float scale,
                                      const float (&scores)[Rows][kKeyBlock],
                                      Operand<T> (&probs)[Rows][kKeyBlock],
                                      float (&rescale)[Rows]) {
  Tile<Rows, 1> maxima, offsets, totals;
  maxima.each([&](int r, int, Vec& lanes) { lanes = splat(queries[r].running_max); });
  for (Index i = 0; i < keys; i += kLanes) {
    maxima.each([&](int r, int, Vec& lanes) { lanes = maximum(lanes, load(scores[r] + i)); });
  }
  totals.each([&](int r, int, Vec& total) {
    const float new_max = reduce_max(maxima.sums[r][0]);
    rescale[r] = exp2<float>(splat((queries[r].running_max - new_max) * scale))[0];
    queries[r].running_max = new_max;
    offsets.sums[r][0] = splat(-new_max * scale);
    total = queries[r].running_sum * rescale[r];
  });
  for (Index i = 0; i < keys; i += kLanes) {
    totals.each([&](int r, int, Vec& total) {
      const Vec prob = exp2<T>(multiply_add(load(scores[r] + i), splat(scale), offsets.sums[r][0]));
      total += prob;
      store(probs[r] + i, prob);
    });
  }
  totals.each([&](int r, int, Vec& total) { queries[r].running_sum = total; });
}

// sums = sums * rescale + P @ V, for one register tile.
template <int Rows, int Vectors, class T>
[[gnu::noinline]] void accumulate_values(const Operand<Computed<T>>* probs, const float* rescale,
                                         const KeyBlock<T>& block, Index keys, Index width,
                                         Index first, float* sums) {
  Tile<Rows, Vectors> tile;
  tile.each([&](int r, int v, Vec& sum) {
    sum = load(sums + r * kQueryStride + first + v * kLanes) * rescale[r];
  });
  for (Index key = 0; key < keys; key += kKeyGroup) {
    const T* columns[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      columns[v] = block.values[key / kKeyGroup] + (first + v * kLanes) * kDepth<T>;
    }
    tile.multiply(probs + key, kKeyBlock, columns, width * kDepth<T>,
                  ceil_div(min(kKeyGroup, keys - key), kDepth<T>));
  }
  tile.store_to(sums + first, kQueryStride);
}

// In the arithmetic of T. The block is in the cache's type, or widened to float.
template <int Rows, class T, class Stored, class Scores>
void attend_block(const KeyBlock<Stored>& block, Index head_size, float scale, QueryState* queries,
                  const Scores& scorer, Index query, bool fetches, float* sums) {
  Index keys = 0;
  for (int r = 0; r < Rows; ++r) keys = max(keys, queries[r].end_key - block.start);
  keys = min(keys, block.groups * kKeyGroup);
  if (keys == 0) return;

  constexpr Index kTileWidth = kTileVectors * kLanes;
  alignas(64) float scores[Rows][kKeyBlock];
  alignas(64) Operand<T> probs[Rows][kKeyBlock];
  float rescale[Rows];
  for (Index key = 0; key < keys; key += kTileWidth) {
    dispatch_size<kTileVectors>(ceil_div(keys - key, kLanes), [&]<int Vectors>() {
      scorer.template compute<Rows, Vectors>(block, query, key, fetches, scores[0]);
    });
  }
  for (int r = 0; r < Rows; ++r) {
    mask_scores(queries[r], block.start, round_up(keys, kLanes), scores[r]);
  }
  online_softmax<Rows, T>(queries, keys, scale * kLog2E, scores, probs, rescale);
  for (Index i = 0; i < head_size; i += kTileWidth) {
    dispatch_size<kTileVectors>(ceil_div(head_size - i, kLanes), [&]<int Vectors>() {
      accumulate_values<Rows, Vectors>(probs[0], rescale, block, keys,
                                       round_up(head_size, kKeyGroup), i, sums);
    });
  }
}

template <class T>
KeyBlock<T> find_key_block(const Pages<T>& pages, const std::int32_t* block_table, Index head,
                           Index start, Index end) {
  KeyBlock<T> block;
  block.start = start;
  block.groups = ceil_div(end - start, kKeyGroup);
  for (Index key = start, i = 0; i < block.groups; key += kKeyGroup, ++i) {
    const Index slot = block_table[key / pages.page_size] * pages.page_size + key % pages.page_size;
    block.keys[i] = pages.keys.row(head) + slot / kKeyGroup * pages.group_elements();
    block.values[i] = pages.values.row(head) + slot / kKeyGroup * pages.group_elements();
  }
  return block;
}

struct alignas(64) WidenedBlock {
  float floats[2 * kKeyBlock * kMaxHeadSize];
};

// A float copy of a block. It gives the same bits, and spares a product that runs in float from
// widening the block again for each tile of queries.
template <class Stored>
KeyBlock<float> widen_key_block(const Pages<Stored>& pages, const KeyBlock<Stored>& from) {
  float* floats = thread_memory<WidenedBlock>().floats;
  KeyBlock<float> block;
  block.start = from.start;
  block.groups = from.groups;
  const Index size = pages.group_elements();
  for (Index i = 0; i < from.groups; ++i) {
    float* keys = floats + i * size;
    float* values = keys + from.groups * size;
    widen_lines(from.keys[i], pages.head_size / kDepth<Stored>, kKeyGroup, keys);
    widen_lines(from.values[i], kKeyGroup / kDepth<Stored>, pages.padded_head_size(), values);
    block.keys[i] = keys;
    block.values[i] = values;
  }
  return block;
}

struct alignas(64) TaskSums {
  float rows[kTaskQueries][kQueryStride];
};

// Attention for `count` queries from `first` on. With grouped-query attention (GQA), the query
// heads that share a KV head are numbered together, as row * queries_per_kv + the head's place
// among them.
template <class Scores, class T, class Stored>
void attend(const AttentionArgs<T, Stored>& args, Index sequence, Index kv_head,
            Index queries_per_kv, Index first, Index count) {
  using Value = Operand<Computed<Stored>>;
  constexpr float kFactor = std::is_same_v<Stored, Fp8> ? kFp8Factor : 1;
  const Index head_size = args.pages.head_size;
  const auto head_in = [&](const Matrix<T>& rows, Index i) {
    const Index head = kv_head * queries_per_kv + (first + i) % queries_per_kv;
    return rows.row((first + i) / queries_per_kv) + head * head_size;
  };
  QueryState queries[kTaskQueries];
  Scores scorer(args, sequence, kv_head);
  auto& sums = thread_memory<TaskSums>().rows;
  for (Index i = 0; i < count; ++i) {
    // The running maximum starts finite. At minus infinity, (old - new) would be NaN for as long
    // as every key so far is masked.
    queries[i] = {0, 0, -1e30f, Vec{}};
    scorer.set_query(i, head_in(args.queries, i));
    std::memset(sums[i], 0, args.pages.padded_head_size() * sizeof(float));
  }

  const auto attend_to = [&](const auto& block) {
    for (Index i = 0; i < count; i += kTileRows) {
      const bool fetches = i == 0 && count <= 2 * kTileRows;
      dispatch_size<kTileRows>(count - i, [&]<int Rows>() {
        attend_block<Rows, Computed<Stored>>(block, head_size, args.scale * kFactor, queries + i,
                                             scorer, i, fetches, sums[i]);
      });
    }
  };
  for (Index set = 0; set < args.key_sets(); ++set) {
    Index first_key = INT32_MAX, end_key = 0;
    for (Index i = 0; i < count; ++i) {
      const std::int32_t* range = args.key_ranges.row((first + i) / queries_per_kv) + 2 * set;
      const bool is_empty = range[0] == range[1];
      queries[i].first_key = is_empty ? 0 : range[0];
      queries[i].end_key = is_empty ? 0 : range[1];
      if (!is_empty) first_key = min(first_key, range[0]);
      end_key = max(end_key, queries[i].end_key);
    }
    const std::int32_t* block_table = args.block_table.row(sequence * args.key_sets() + set);
    // The first block lacks the groups before the earliest range, whose pages may hold anything.
    // A key keeps its lane, so the sums have the bits that masking those groups would give.
    for (Index start = first_key / kKeyGroup * kKeyGroup, end; start < end_key; start = end) {
      end = min(end_key, round_up(start + 1, kKeyBlock));
      const auto block = find_key_block(args.pages, block_table, kv_head, start, end);
      scorer.set_keys(block);
      if constexpr (!std::is_same_v<Stored, Value>) {
        if (count >= kQueriesWorthWidening) {
          attend_to(widen_key_block(args.pages, block));
          continue;
        }
      }
      attend_to(block);
    }
  }

  for (Index i = 0; i < count; ++i) {
    const float total = reduce_sum(queries[i].running_sum);
    const float inverse = kFactor / total;
    T* out = head_in(args.out, i);
    for (Index j = 0; j < head_size; j += kLanes) {
      store(out + j, total != 0 ? load(sums[i] + j) * inverse : Vec{}, head_size - j);
    }
  }
}

template <class T, class Stored, class Scores = FloatScores<T, Stored>>
void attention(const AttentionArgs<T, Stored>& args) {
  const Index kv_heads = args.pages.keys.rows, sequences = args.sequences();
  const Index queries_per_kv = args.queries.cols / args.pages.head_size / kv_heads;
  const std::int32_t* starts = args.query_start_loc.data;
  // Larger tasks fetch and widen the keys less often, but every thread needs several.
  const Index share = args.queries.rows * queries_per_kv * kv_heads / worthwhile_tasks();
  const Index task_queries = min(max(share / kTileRows, 16) * kTileRows, kTaskQueries);
  const auto blocks_of = [&](Index sequence) {
    return ceil_div((starts[sequence + 1] - starts[sequence]) * queries_per_kv, task_queries);
  };
  Index blocks = 0;
  for (Index sequence = 0; sequence < sequences; ++sequence) blocks += blocks_of(sequence);

  parallel_for(kv_heads * blocks, [&](Index task) {
    Index sequence = 0, block = task % blocks;
    for (; block >= blocks_of(sequence); ++sequence) block -= blocks_of(sequence);
    const Index first = starts[sequence] * queries_per_kv + block * task_queries;
    const Index count = min(task_queries, starts[sequence + 1] * queries_per_kv - first);
    attend<Scores>(args, sequence, task / blocks, queries_per_kv, first, count);
  });
}

}  // namespace
}  // namespace tectum
