// A panel of 8-bit weights. A group is summed exactly, in integers, and groups add up in order.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

struct Int8Group {
  std::int8_t levels[kInt8Group];
  float scale;
  std::int32_t start;  // Where a sum starts, so that the weights' offset cancels.
};

template <class T>
Int8Group quantize(const T* x, Index count) {
  using Bytes = std::int8_t __attribute__((vector_size(kLanes)));
  constexpr float kRounder = 0x1.8p23f;  // Adding it rounds to a whole number, ties to even.
  Vec values[kInt8Group / kLanes] = {}, peaks = {}, not_finite = {}, total = {};
  for (Index i = 0; i < lesser(count, kInt8Group); i += kLanes) {
    const Vec value = values[i / kLanes] = load(x + i, count - i);
    peaks = maximum(peaks, maximum(value, -value));
    not_finite += value * 0.0f;
  }
  Int8Group group;
  group.scale = max_lane(peaks) / 127 + sum_lanes(not_finite);
  for (Index i = 0; i < kInt8Group; i += kLanes) {
    const Vec levels =
        group.scale > 1e-30f ? values[i / kLanes] / group.scale + kRounder - kRounder : Vec{};
    write_lanes(group.levels + i,
                __builtin_convertvector(__builtin_convertvector(levels, Ints), Bytes), kLanes);
    total += levels;
  }
  group.start = -kInt8Offset * int(sum_lanes(total));
  return group;
}

template <int Rows>
[[gnu::noinline]] void add_int8_group(const Int8Group* x, Index groups, const std::int32_t* words,
                                      float* sums, Prefetch prefetch) {
  Tile<Rows, kTileVectors, Ints> tile;
  tile.each([&](int r, int, Ints& sum) { sum = Ints{} + x[r * groups].start; });
  const std::int8_t* columns[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) {
    columns[v] = reinterpret_cast<const std::int8_t*>(words + kPanelWidth + v * kLanes);
    __builtin_prefetch(prefetch.start - (v + 1) * prefetch.spacing);  // The scales' worth.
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
void apply_int8_panel(const LinearArgs<T, Out>& args, const Int8Group* x, Index panel, Index first,
                      Index end) {
  constexpr Index kGroupWords = (1 + kInt8Group / 4) * kPanelWidth;
  const Index groups = ceil_div(args.x.cols, kInt8Group);
  alignas(64) float sums[kStreamedRows][kPanelWidth];
  for (; first < end; first += kStreamedRows) {
    const Index rows = lesser(kStreamedRows, end - first);
    std::memset(sums, 0, rows * sizeof sums[0]);
    for (Index group = 0; group < groups; ++group) {
      const std::int32_t* words = args.words.row(panel) + group * kGroupWords;
      for (Index row = 0; row < rows; row += kTileRows) {
        with_size<kTileRows>(rows - row, [&]<int Rows>() {
          add_int8_group<Rows>(x + (first + row) * groups + group, groups, words, sums[row],
                               part_of_prefetch(words, 4 * kGroupWords, row, rows));
        });
      }
    }
    for (Index row = 0; row < rows; ++row) finish_row(args, first + row, panel, sums[row]);
  }
}

}  // namespace
}  // namespace tectum
