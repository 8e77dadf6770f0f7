// The product of 8-bit weights and activations (W8A8). A group is summed exactly, in integers, and
// groups add up in order.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

// A group of one row's activations, which are quantized as they are packed.
struct Int8Group {
  static constexpr Index kFeatures = kInt8Group;
  std::int8_t levels[kInt8Group];
  float scale;
  // What a dot product with this group starts from. It cancels the kInt8Offset in each weight.
  std::int32_t compensation;

  template <class T>
  void pack(const T* x, Index count) {
    using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
    constexpr float kRounder = 0x1.8p23f;  // Adding it rounds to a whole number, ties to even.
    Vec values[kInt8Group / kLanes], total = {};
    // As integers, magnitudes are ordered as they are as floats, and NaN is the largest.
    const auto larger = [](Vec a, Vec b) { return (Vec)((Ints)a > (Ints)b ? (Ints)a : (Ints)b); };
    Vec magnitudes = {};
#pragma GCC unroll 16
    for (Index i = 0; i < kInt8Group; i += kLanes) {
      values[i / kLanes] = i < count ? load(x + i, count - i) : Vec{};
      magnitudes = larger(magnitudes, (Vec)((Ints)values[i / kLanes] & INT32_MAX));
    }
    const float absmax = reduce(magnitudes, larger);
    // This adds zero, or NaN for a NaN or an infinity, which then reaches the result by the scale.
    const float step = absmax / 127 + absmax * 0.0f;
#pragma GCC unroll 16
    for (Index i = 0; i < kInt8Group; i += kLanes) {
      const Vec whole = step > 1e-30f ? values[i / kLanes] / step + kRounder - kRounder : Vec{};
      write_lanes(levels + i, __builtin_convertvector(__builtin_convertvector(whole, Ints), Bytes),
                  kLanes);
      total += whole;
    }
    scale = step;
    compensation = kInt8Offset ? -kInt8Offset * int(reduce_sum(total)) : 0;
  }
};

// One group of a panel.
struct Int8Weights {
  float scales[kPanelWidth];
  std::int8_t levels[kInt8Group / 4][kPanelWidth][4];
};

// Scales a group's integer sums, and adds them to those of the earlier groups.
template <int Rows>
[[gnu::always_inline]] inline void add_group(Tile<Rows, kTileVectors, Ints>& group,
                                             const Int8Group* x, const Int8Weights& weights,
                                             float* sums) {
  Tile<1, kTileVectors> scales;
  scales.load_from(weights.scales, 0);
  float row_scale = 0;
  group.each([&](int r, int v, Ints& sum) {
    if (v == 0) row_scale = x[r].scale;
    float* to = sums + r * kPanelWidth + v * kLanes;
    store(to,
          multiply_add(__builtin_convertvector(sum, Vec), scales.sums[0][v] * row_scale, load(to)));
  });
  // GCC would otherwise keep a second copy of the sums for the next group, on the stack.
  compiler_barrier();
}

// With `Streams`, the weights come from memory, and otherwise from the L1 cache.
template <int Rows, bool Streams>
[[gnu::noinline]] void int8_microkernel(const Int8Weights* weights, TileJob<Int8Group> job) {
  constexpr Index kSteps = kInt8Group / 4;
  if (!job.resumes) std::memset(job.sums, 0, Rows * kPanelWidth * sizeof(float));
  for (; job.features > 0; job.features -= kInt8Group, ++weights, job.next_line(kTileRows)) {
    if (!Streams) job.prefetch_for_line<Rows>();
    Tile<Rows, kTileVectors, Ints> tile;
    tile.each([&](int r, int, Ints& sum) { sum = Ints{} + job.x[r].compensation; });
    const std::int8_t* columns[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) columns[v] = weights->levels[0][v * kLanes];
    tile.template multiply<Streams>(job.x->levels, sizeof(Int8Group), columns, 4 * kPanelWidth,
                                    kSteps, job.prefetch_with_steps(kSteps));
    add_group(tile, job.x, *weights, job.sums);
  }
}

struct Int8Product {
  using Input = PackedRows<Int8Group, kTileRows>;

  static void multiply(const Panels& panels, const Input& x, const Block& block, BlockSums& sums) {
    const auto run = [&](const Int8Weights* weights, Index rows, const TileJob<Int8Group>& job) {
      dispatch_size<kTileRows>(rows, [&]<int Rows>() {
        if (block.rows <= kStreamedRows) return int8_microkernel<Rows, true>(weights, job);
        int8_microkernel<Rows, false>(weights, job);
      });
    };
    for_each_tile(panels, x, block, sums, sizeof(Int8Weights),
                  slice_lines(block, sizeof Int8Weights::levels), in_place<Int8Weights>, run);
  }
};

}  // namespace
}  // namespace tectum
