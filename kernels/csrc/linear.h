// A linear layer on packed weights, with bias, activation and residual fused.
#pragma once

#include "thread_pool.h"
#include "tile.h"

namespace tectum {
namespace {

constexpr Index kPanelWidth = kTileVectors * kLanes;
// A task keeps one panel in the L2 cache while this many rows stream past it.
constexpr Index kLinearTaskRows = 32 * kTileRows;
constexpr Index kWeightPrefetchBytes = 2048;

// Sums `features` inputs of a panel. With `resume`, it carries on from what is in `sums`.
template <int Rows, Index Ahead, class T>
[[gnu::noinline]] void multiply_panel(const T* x, Index x_stride, const T* panel, Index features,
                                      bool resume, float* sums) {
  const T* columns[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) columns[v] = panel + v * kLanes * kDepth<T>;
  Tile<Rows, kTileVectors> tile;
  tile.each([&](int r, int v, Vec& sum) {
    sum = resume ? load(sums + r * kPanelWidth + v * kLanes) : Vec{};
  });
  tile.template multiply<Ahead>(x, x_stride, columns, kPanelWidth * kDepth<T>,
                                features / kDepth<T>);
  tile.store_to(sums, kPanelWidth);
}

template <class Out>
inline Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::kRelu:
      return maximum(Vec{}, x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return gelu_tanh<Out>(x);
    case Activation::kQuickGelu:
      return gate_by_sigmoid<Out>(x, x * 1.702f);
    case Activation::kGatedSilu:
      return gate_by_sigmoid<Out>(x, x);
    default:
      return x;
  }
}

template <class T, class Out>
void finish_row(const LinearArgs<T, Out>& args, Index row, Index panel, const float* sums) {
  const bool gated = args.activation == Activation::kGatedSilu;
  const Index width = gated ? kPanelWidth / 2 : kPanelWidth;
  const Index count = lesser(width, args.out.cols - panel * width);
  const auto total = [&](Index half, Index column) {
    Vec sum = load(sums + half * width + column);
    if (args.bias.rows) sum += load(args.bias.row(panel) + half * width + column);
    if (args.addend.rows) {
      const float* addend = args.addend.row(row) + half * args.out.cols + panel * width;
      sum += load(addend + column, count - column);
    }
    return sum;
  };
  Out* out = args.out.row(row) + panel * width;
  for (Index column = 0; column < count; column += kLanes) {
    Vec value = activate<Out>(args.activation, total(0, column));
    if (gated) value *= total(1, column);
    if (args.accumulate) value += load(out + column, count - column);
    store(out + column, value, count - column);
  }
}

template <class T, class Out>
void apply_panel(const LinearArgs<T, Out>& args, Index panel, Index first, Index end) {
  alignas(64) float sums[kTileRows][kPanelWidth];
  for (Index row = first; row < end; row += kTileRows) {
    const Index rows = lesser(kTileRows, end - row);
    with_size<kTileRows>(rows, [&]<int Rows>() {
      multiply_panel<Rows, kWeightPrefetchBytes / sizeof(T)>(
          args.x.row(row), args.x.stride, args.panels.row(panel), args.x.cols, false, sums[0]);
    });
    for (Index r = 0; r < rows; ++r) finish_row(args, row + r, panel, sums[r]);
  }
}

// Expands part of a 4-bit group to the layout of an ordinary panel.
template <class T>
void dequantize(const std::int32_t* header, const std::int32_t* words, Index features, T* panel) {
  for (Index column = 0; column < kPanelWidth; column += kLanes) {
    const Ints head = read_lanes<Ints>(header + column, kLanes);
    // A scale has 20 bits and a level has 4, so these products are exact.
    const Vec scale = (Vec)(head & ~15), offset = -__builtin_convertvector(head & 15, Vec) * scale;
    for (Index feature = 0; feature < features; feature += kInt4PerWord) {
      const std::int32_t* from = words + feature / kInt4PerWord * kPanelWidth + column;
      __builtin_prefetch(from + kWeightPrefetchBytes);
      const Ints levels = read_lanes<Ints>(from, kLanes);
      const auto weight = [&](int i) {
        return multiply_add(__builtin_convertvector((levels >> 4 * i) & 15, Vec), scale, offset);
      };
#pragma GCC unroll 8
      for (int i = 0; i < kInt4PerWord; i += kDepth<T>) {
        T* to = panel + (feature + i) * kPanelWidth + column * kDepth<T>;
        if constexpr (kDepth<T> == 1) {
          store(to, weight(i));
        } else {
          const Words pairs = to_bfloat16_pairs(weight(i), weight(i + 1));
          std::memcpy(to, &pairs, sizeof pairs);
        }
      }
    }
  }
}

// The sums run in the same order as for a panel of the dequantized weights, and equal them.
template <class T, class Out>
void apply_int4_panel(const LinearArgs<T, Out>& args, Index panel, Index first, Index end) {
  constexpr Index kSliceFeatures = 128;  // Small enough to stay in the L1 cache.
  alignas(64) T slice[kSliceFeatures * kPanelWidth];
  alignas(64) float sums[kLinearTaskRows][kPanelWidth];
  const Index group_words = (1 + args.group_size / kInt4PerWord) * kPanelWidth;
  for (Index start = 0, features = 0; start < args.x.cols; start += features) {
    const Index within = start % args.group_size;
    const std::int32_t* header =
        args.int4_panels.row(panel) + start / args.group_size * group_words;
    features = lesser(kSliceFeatures, args.group_size - within);
    dequantize(header, header + (1 + within / kInt4PerWord) * kPanelWidth, features, slice);
    for (Index row = first; row < end; row += kTileRows) {
      with_size<kTileRows>(end - row, [&]<int Rows>() {
        multiply_panel<Rows, 0>(args.x.row(row) + start, args.x.stride, slice, features, start > 0,
                                sums[row - first]);
      });
    }
  }
  for (Index row = first; row < end; ++row) finish_row(args, row, panel, sums[row - first]);
}

template <class T, class Out>
void linear(const LinearArgs<T, Out>& args) {
  const Index row_blocks = ceil_div(args.x.rows, kLinearTaskRows);
  const Index panels = args.group_size ? args.int4_panels.rows : args.panels.rows;
  parallel_for(panels * row_blocks, [&](Index task) {
    const Index panel = task / row_blocks, first = task % row_blocks * kLinearTaskRows;
    const Index end = lesser(args.x.rows, first + kLinearTaskRows);
    (args.group_size ? apply_int4_panel<T, Out> : apply_panel<T, Out>)(args, panel, first, end);
  });
}

}  // namespace
}  // namespace tectum
