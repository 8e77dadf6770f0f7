// The product of 8-bit weights and activations (W8A8). A group is summed exactly, in integers, and
// groups add up in order.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

// As integers, magnitudes are ordered as they are as floats, and NaN is the largest.
inline Vec larger_magnitude(Vec absmax, Vec value) {
  const Ints magnitude = (Ints)value & INT32_MAX;
  return (Vec)((Ints)absmax > magnitude ? (Ints)absmax : magnitude);
}

// This adds zero, or NaN for a NaN or an infinity, which then reaches the result by the scale.
inline Vec int8_scale(Vec absmax) { return absmax / 127 + absmax * 0.0f; }

inline Vec int8_level(Vec value, Vec scale) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it rounds to a whole number, ties to even.
  return scale > 1e-30f ? value / scale + kRounder - kRounder : Vec{};
}

// A line of one row's activations, which are quantized as they are packed. A group is one or more
// lines, and only its first has the scale and the compensation.
struct Int8Line {
  static constexpr Index kFeatures = kInt8Line;
  std::int8_t levels[kFeatures];
  float scale;
  // What a dot product with this group starts from. It cancels the kInt8Offset in each weight.
  std::int32_t compensation;

  template <class T>
  static void pack(const T* x, Index count, Index group_size, Int8Line* to, Index stride) {
    for (Index i = 0; i < count; i += group_size, to += group_size / kFeatures * stride)
      quantize(x + i, min(group_size, count - i), to, stride);
  }

 private:
  // Calls visit(line, place in the line, vector). The last line is filled up with zeros.
  template <class T, class Visit>
  [[gnu::always_inline]] static void for_each_vector(const T* x, Index count, const Visit& visit) {
    Index line = 0;
    for (; count >= kFeatures; count -= kFeatures, x += kFeatures, ++line) {
#pragma GCC unroll 4
      for (Index i = 0; i < kFeatures; i += kLanes) visit(line, i, load(x + i));
    }
    for (Index i = 0; count > 0 && i < kFeatures; i += kLanes)
      visit(line, i, i < count ? load(x + i, count - i) : Vec{});
  }

  template <class T>
  static void quantize(const T* x, Index count, Int8Line* to, Index stride) {
    using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
    Vec absmax = {}, total = {};
    for_each_vector(x, count,
                    [&](Index, Index, Vec value) { absmax = larger_magnitude(absmax, value); });
    const Vec scale = int8_scale(splat(reduce(absmax, larger_magnitude)));
    for_each_vector(x, count, [&](Index line, Index i, Vec value) {
      const Vec whole = int8_level(value, scale);
      write_lanes(to[line * stride].levels + i,
                  __builtin_convertvector(__builtin_convertvector(whole, Ints), Bytes), kLanes);
      total += whole;
    });
    to->scale = scale[0];
    to->compensation = kInt8Offset ? -kInt8Offset * int(reduce_sum(total)) : 0;
  }
};

// The weights that meet a line. Each line of a group repeats its scales.
struct Int8Weights {
  float scales[kPanelWidth];
  std::int8_t levels[kInt8Line / 4][kPanelWidth][4];
};

// Scales a group's integer sums, and adds them to those of the earlier groups.
template <int Rows>
[[gnu::always_inline]] inline void add_group(Tile<Rows, kTileVectors, Ints>& group,
                                             const Int8Line* x, const Int8Weights& weights,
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

// A slice holds whole groups.
template <class Input>
Index int8_slice_lines(const Input& x, const Block& block) {
  return round_up(slice_lines(block, sizeof Int8Weights::levels), x.group_size / kInt8Line);
}

// With `Streams`, the weights come from memory, and otherwise from a cache.
template <int Rows, bool Streams>
[[gnu::noinline]] void int8_microkernel(const Int8Weights* weights, Index group_size,
                                        const TileJob<Int8Line>& given) {
  constexpr Index kSteps = kInt8Line / 4;
  TileJob job = given;
  if (!job.resumes) std::memset(job.sums, 0, Rows * kPanelWidth * sizeof(float));
  for (; job.features > 0; job.features -= group_size) {
    const Int8Line* first = job.x;
    const Int8Weights* end = weights + ceil_div(min(group_size, job.features), kInt8Line);
    Tile<Rows, kTileVectors, Ints> tile;
    tile.each([&](int r, int, Ints& sum) { sum = Ints{} + first[r].compensation; });
    do {
      if (!Streams) job.prefetch_for_line<Rows>();
      const std::int8_t* columns[kTileVectors];
      for (int v = 0; v < kTileVectors; ++v) columns[v] = weights->levels[0][v * kLanes];
      tile.template multiply<Streams>(job.x->levels, sizeof(Int8Line), columns, 4 * kPanelWidth,
                                      kSteps, job.prefetch_with_steps(kSteps));
      job.next_line(kTileRows);
    } while (++weights < end);
    add_group(tile, first, end[-1], job.sums);
  }
}

struct Int8Product {
  using Input = PackedRows<Int8Line, kTileRows>;

  static void multiply(const Panels& panels, const Input& x, const Block& block, BlockSums& sums) {
    const auto run = [&](const Int8Weights* weights, Index rows, const TileJob<Int8Line>& job) {
      dispatch_size<kTileRows>(rows, [&]<int Rows>() {
        if (block.rows <= kStreamedRows)
          return int8_microkernel<Rows, true>(weights, x.group_size, job);
        int8_microkernel<Rows, false>(weights, x.group_size, job);
      });
    };
    for_each_tile(panels, x, block, sums, sizeof(Int8Weights), int8_slice_lines(x, block),
                  in_place<Int8Weights>, run);
  }
};

}  // namespace
}  // namespace tectum
