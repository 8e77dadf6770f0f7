// The GEMM of a panel of 8-bit weights and activations (W8A8). A group is summed exactly, in
// integers, and groups add up in order.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

struct Int8Group {
  std::int8_t levels[kInt8Group];
  float scale;
  // What a dot product with this group starts from. It cancels the kInt8Offset in each weight.
  std::int32_t compensation;
};

template <class T>
Int8Group quantize(const T* x, Index count) {
  using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
  constexpr float kRounder = 0x1.8p23f;  // Adding it rounds to a whole number, ties to even.
  Vec values[kInt8Group / kLanes] = {}, absmax = {}, not_finite = {}, total = {};
  for (Index i = 0; i < min(count, kInt8Group); i += kLanes) {
    const Vec value = load(x + i, count - i);
    values[i / kLanes] = value;
    absmax = maximum(absmax, maximum(value, -value));
    // This adds zero, or NaN for a NaN or an infinity, which then reaches the result by the scale.
    not_finite += value * 0.0f;
  }
  Int8Group group;
  group.scale = reduce_max(absmax) / 127 + reduce_sum(not_finite);
  for (Index i = 0; i < kInt8Group; i += kLanes) {
    const Vec levels =
        group.scale > 1e-30f ? values[i / kLanes] / group.scale + kRounder - kRounder : Vec{};
    write_lanes(group.levels + i,
                __builtin_convertvector(__builtin_convertvector(levels, Ints), Bytes), kLanes);
    total += levels;
  }
  group.compensation = -kInt8Offset * int(reduce_sum(total));
  return group;
}

template <int Rows>
[[gnu::noinline]] void add_int8_group(const Int8Group* x, Index groups, const std::int32_t* words,
                                      float* sums, Prefetch prefetch) {
  Tile<Rows, kTileVectors, Ints> tile;
  tile.each([&](int r, int, Ints& sum) { sum = Ints{} + x[r * groups].compensation; });
  const std::int8_t* columns[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) {
    columns[v] = reinterpret_cast<const std::int8_t*>(words + kPanelWidth + v * kLanes);
    // The product below prefetches only as many bytes as the levels take. This covers the scales.
    __builtin_prefetch(prefetch.start - (v + 1) * prefetch.spacing);
  }
  tile.template multiply<true>(x->levels, groups * sizeof(Int8Group), columns, 4 * kPanelWidth,
                               kInt8Group / 4, prefetch);
  tile.each([&](int r, int v, Ints& sum) {
    const Vec scale = read_lanes<Vec>(words + v * kLanes, kLanes) * x[r * groups].scale;
    float* to = sums + r * kPanelWidth + v * kLanes;
    store(to, multiply_add(__builtin_convertvector(sum, Vec), scale, load(to)));
  });
}

template <class T, class Out>
void gemm_panel_int8(const LinearArgs<T, Out>& args, const Int8Group* x, Index panel, Index first,
                     Index end) {
  constexpr Index kGroupWords = (1 + kInt8Group / 4) * kPanelWidth;
  const Index groups = ceil_div(args.x.cols, kInt8Group);
  alignas(64) float sums[kStreamedRows][kPanelWidth];
  for (; first < end; first += kStreamedRows) {
    const Index rows = min(kStreamedRows, end - first);
    std::memset(sums, 0, rows * sizeof sums[0]);
    for (Index group = 0; group < groups; ++group) {
      const std::int32_t* words = args.words.row(panel) + group * kGroupWords;
      for (Index row = 0; row < rows; row += kTileRows) {
        dispatch_size<kTileRows>(rows - row, [&]<int Rows>() {
          add_int8_group<Rows>(x + (first + row) * groups + group, groups, words, sums[row],
                               prefetch_for_tile(words, 4 * kGroupWords, row, rows));
        });
      }
    }
    for (Index row = 0; row < rows; ++row) epilogue(args, first + row, panel, sums[row]);
  }
}

}  // namespace
}  // namespace tectum
