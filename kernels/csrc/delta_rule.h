// The gated delta rule, as a recurrence in prefill too, so that a row has the same bits in any
// chunking.
//
// The columns of a head's state are independent. So a task takes one tile of columns through all
// the rows of a sequence, and the tile stays in the L1 cache meanwhile.
#pragma once

#include <memory>

#include "rowwise.h"
#include "state_pages.h"
#include "subnormals.h"
#include "tile.h"

namespace tectum {
namespace {

constexpr int kStateVectors = kStateColumns / kLanes;
// A product with the state is summed in this many interleaved parts, so that every build has four
// independent chains of multiply-adds.
constexpr int kSumParts = 4 / kStateVectors;

using StateRow = float[kStateColumns];
using PartialSums = Tile<kSumParts, kStateVectors>;

// How much of a head's state one row keeps, and how strongly it writes to it.
struct Gates {
  float decay, beta;
};

// Scales a head to the given length.
template <class T>
void l2_normalize(const T* x, Index size, float length, float* out) {
  Vec squares = {};
  for (Index i = 0; i < size; i += kLanes) {
    const Vec value = load(x + i, size - i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = length / __builtin_sqrtf(reduce_sum(squares) + 1e-6f);
  for (Index i = 0; i < size; i += kLanes) store(out + i, load(x + i, size - i) * scale, size - i);
}

inline float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

// What all the tiles of a head share, worked out once. A head's rows lie one after another.
class SharedInputs {
 public:
  template <class T>
  explicit SharedInputs(const DeltaRuleArgs<T>& args)
      : rows_(args.values.rows),
        key_size_(args.key_head_size),
        keys_and_queries_(new float[rows_ * 2 * args.keys.cols]),
        gates_(new Gates[rows_ * args.value_heads()]) {
    const float query_length = 1.0f / __builtin_sqrtf(key_size_);
    for_each_row(rows_, [&](Index row) {
      for (Index head = 0; head < args.key_heads(); ++head) {
        const Index column = head * key_size_;
        l2_normalize(args.keys.row(row) + column, key_size_, 1.0f, key(head, row));
        l2_normalize(args.queries.row(row) + column, key_size_, query_length, query(head, row));
      }
      for (Index head = 0; head < args.value_heads(); ++head) {
        const float a = load(args.a.row(row) + head, 1)[0], b = load(args.b.row(row) + head, 1)[0];
        const float dt = softplus(a + args.dt_bias.data[head]);
        gates(head, row) = {__builtin_expf(-args.decay_rate.data[head] * dt),
                            1.0f / (1.0f + __builtin_expf(-b))};
      }
    });
  }

  float* key(Index key_head, Index row) const {
    return &keys_and_queries_[(key_head * rows_ + row) * 2 * key_size_];
  }
  float* query(Index key_head, Index row) const { return key(key_head, row) + key_size_; }
  Gates& gates(Index value_head, Index row) const { return gates_[value_head * rows_ + row]; }

 private:
  Index rows_, key_size_;
  std::unique_ptr<float[]> keys_and_queries_;
  std::unique_ptr<Gates[]> gates_;
};

[[gnu::always_inline]] inline void store_total(const PartialSums& parts, StateRow& out) {
  for (int v = 0; v < kStateVectors; ++v) {
    Vec total = parts.sums[0][v];
    for (int part = 1; part < kSumParts; ++part) total += parts.sums[part][v];
    store(out + v * kLanes, total);
  }
}

// recalled = key @ state, for a sequence's first row. It sums in the same order as `advance`.
inline void recall(const float* state, Index key_size, const float* key, StateRow& recalled) {
  PartialSums sums;
  sums.clear();
  for (Index first = 0; first < key_size; first += kSumParts) {
    sums.each([&](int part, int v, Vec& sum) {
      const Index i = first + part;
      sum = multiply_add(splat(key[i]), load(state + i * kStateColumns + v * kLanes), sum);
    });
  }
  store_total(sums, recalled);
}

// What one row does to a tile. `delta` is beta * (value - what the decayed state recalls for key).
struct RowUpdate {
  const float *query, *key, *next_key;
  float decay;
  StateRow delta;
};

// One row, in one pass over the tile, which also fetches `next_tile` if there is one:
//   after = decay * before + outer(key, delta);  out = query @ after;  recalled = next_key @ after
// An ordinary store would first read the line that it overwrites, so a target takes streaming ones.
template <bool Streams>
void advance(const float* before, float* after, Index key_size, const RowUpdate update,
             const float* next_tile, StateRow& out, StateRow& recalled) {
  Vec deltas[kStateVectors];
  for (int v = 0; v < kStateVectors; ++v) deltas[v] = load(update.delta + v * kLanes);
  PartialSums outs, recalls;
  outs.clear();
  recalls.clear();
  for (Index first = 0; first < key_size; first += kSumParts) {
#pragma GCC unroll 4
    for (int part = 0; part < kSumParts; ++part) {
      const Index i = first + part;
      const Vec key = splat(update.key[i]), next_key = splat(update.next_key[i]);
      const Vec query = splat(update.query[i]);
      if (next_tile) __builtin_prefetch(next_tile + i * kStateColumns, 0, 2);
#pragma GCC unroll 4
      for (int v = 0; v < kStateVectors; ++v) {
        const Index place = i * kStateColumns + v * kLanes;
        const Vec value = multiply_add(key, deltas[v], load(before + place) * update.decay);
        if constexpr (Streams) {
          store_streaming(after + place, value);
        } else {
          store(after + place, value);
        }
        outs.sums[part][v] = multiply_add(query, value, outs.sums[part][v]);
        recalls.sums[part][v] = multiply_add(next_key, value, recalls.sums[part][v]);
      }
    }
  }
  if constexpr (Streams) finish_streaming();
  store_total(outs, out);
  store_total(recalls, recalled);
}

// A tile of fewer than kStateColumns columns is stored without the others, which are zeros here.
inline void read_tile(const StatePart& stored, Index key_size, Index columns, float* tile) {
  stored.read(tile);
  if (columns == kStateColumns) return;
  for (Index i = key_size - 1; i >= 0; --i) {
    float* row = tile + i * kStateColumns;
    std::memmove(row, tile + i * columns, columns * sizeof(float));
    std::memset(row + columns, 0, (kStateColumns - columns) * sizeof(float));
  }
}

inline void write_tile(const StatePart& stored, Index key_size, Index columns, float* tile) {
  for (Index i = 0; columns < kStateColumns && i < key_size; ++i) {
    std::memmove(tile + i * columns, tile + i * kStateColumns, columns * sizeof(float));
  }
  stored.write(tile);
}

// All the rows of one sequence, for the columns of one head from `head_column` on.
template <class T>
void run_tile(const DeltaRuleArgs<T>& args, const SharedInputs& inputs, Index sequence, Index head,
              Index head_column) {
  const Index key_size = args.key_head_size;
  const Index key_head = head / (args.value_heads() / args.key_heads());
  const Index column = head * args.value_head_size() + head_column;
  const Index columns = min(kStateColumns, args.value_head_size() - head_column);
  const Index first = args.states.query_start_loc.data[sequence];
  const Index end = args.states.query_start_loc.data[sequence + 1];
  const auto tile_at = [&](Index start) {
    return StatePart(args.states, sequence, start * key_size, columns * key_size);
  };

  // A decode step is bound by memory. So where the tile lies in one piece, the first row reads the
  // source itself and the last row writes the target itself, and `tile` serves only the rest.
  alignas(64) float tile[kMaxStateRows * kStateColumns];
  const StatePart stored = tile_at(column);
  const bool is_plain = columns == kStateColumns && first < end;
  const float* source = is_plain ? stored.source_in_place() : nullptr;
  float* target = is_plain ? stored.target_in_place() : nullptr;
  const bool is_last = column + columns == args.values.cols;
  const float* next_tile = is_last ? nullptr : tile_at(column + columns).source_in_place();
  if (!source) read_tile(stored, key_size, columns, tile);
  const float* before = source ? source : tile;

  StateRow recalled, out;
  if (first < end) recall(before, key_size, inputs.key(key_head, first), recalled);
  for (Index row = first; row < end; ++row) {
    const auto [decay, beta] = inputs.gates(head, row);
    const Index next = min(row + 1, end - 1);
    // Rows lie too far apart for the hardware prefetcher to follow.
    __builtin_prefetch(args.values.row(next) + column);
    __builtin_prefetch(args.out.row(next) + column, 1);
    RowUpdate update = {inputs.query(key_head, row),
                        inputs.key(key_head, row),
                        inputs.key(key_head, next),
                        decay,
                        {}};
    for (Index i = 0; i < columns; i += kLanes) {
      const Vec value = load(args.values.row(row) + column + i, columns - i);
      store(update.delta + i, beta * (value - decay * load(recalled + i)));
    }
    if (target && row == end - 1) {
      advance<true>(before, target, key_size, update, next_tile, out, recalled);
    } else {
      advance<false>(before, tile, key_size, update, next_tile, out, recalled);
    }
    before = tile;
    next_tile = nullptr;
    for (Index i = 0; i < columns; i += kLanes) {
      store(args.out.row(row) + column + i, load(out + i), columns - i);
    }
  }
  if (!target) write_tile(stored, key_size, columns, tile);
}

template <class T>
void delta_rule(const DeltaRuleArgs<T>& args) {
  const SharedInputs inputs(args);
  const Index heads = args.value_heads(), tiles = ceil_div(args.value_head_size(), kStateColumns);
  parallel_for(args.states.sequences() * heads * tiles, [&](Index task) {
    const FlushSubnormals as_the_state_decays;
    run_tile(args, inputs, task / tiles / heads, task / tiles % heads,
             task % tiles * kStateColumns);
  });
}

}  // namespace
}  // namespace tectum
