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

template <int Rows, class T>
[[gnu::noinline]] void multiply_panel(const T* x, Index x_stride, const T* panel, Index features,
                                      float* sums) {
  const T* columns[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) columns[v] = panel + v * kLanes * kDepth<T>;
  Tile<Rows, kTileVectors> tile;
  tile.clear();
  tile.template multiply<kWeightPrefetchBytes / sizeof(T)>(
      x, x_stride, columns, kPanelWidth * kDepth<T>, features / kDepth<T>);
  tile.store_to(sums, kPanelWidth);
}

template <class T, class Out>
void finish_row(const LinearArgs<T, Out>& args, Index row, Index panel, const float* sums) {
  const auto biased = [&](Index column) {
    const Vec sum = load(sums + column);
    return args.bias.rows ? sum + load(args.bias.row(panel) + column) : sum;
  };
  const Index width = args.activation == Activation::kGatedSilu ? kPanelWidth / 2 : kPanelWidth;
  const Index count = lesser(width, args.out.cols - panel * width);
  Out* out = args.out.row(row) + panel * width;
  for (Index column = 0; column < count; column += kLanes) {
    Vec value = biased(column);
    if (args.activation == Activation::kGeluTanh) {
      value = gelu_tanh<Out>(value);
    } else if (args.activation == Activation::kGatedSilu) {
      value = gate_by_sigmoid<Out>(value, value) * biased(column + width);
    }
    if (args.accumulate) value += load(out + column, count - column);
    store(out + column, value, count - column);
  }
}

template <class T, class Out>
void linear(const LinearArgs<T, Out>& args) {
  const Index row_blocks = ceil_div(args.x.rows, kLinearTaskRows);
  parallel_for(args.panels.rows * row_blocks, [&](Index task) {
    const Index panel = task / row_blocks, first = task % row_blocks * kLinearTaskRows;
    const Index end = lesser(args.x.rows, first + kLinearTaskRows);
    alignas(64) float sums[kTileRows][kPanelWidth];
    for (Index row = first; row < end; row += kTileRows) {
      const Index rows = lesser(kTileRows, end - row);
      with_size<kTileRows>(rows, [&]<int Rows>() {
        multiply_panel<Rows>(args.x.row(row), args.x.stride, args.panels.row(panel), args.x.cols,
                             sums[0]);
      });
      for (Index r = 0; r < rows; ++r) finish_row(args, row + r, panel, sums[r]);
    }
  });
}

}  // namespace
}  // namespace tectum
