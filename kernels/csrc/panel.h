// The GEMM of one panel: as many of a linear layer's output columns as one register tile holds.
#pragma once

#include "tile.h"

namespace tectum {
namespace {

constexpr Index kPanelWidth = kTileVectors * kLanes;
// A task keeps one panel in the L2 cache while this many rows stream past it.
constexpr Index kLinearTaskRows = 32 * kTileRows;
constexpr Index kWeightPrefetchBytes = 4096;
// Up to this many rows, reading the weights takes about as long as multiplying by them.
constexpr Index kStreamedRows = 8 * kTileRows;

// Several tiles of rows multiply by the same slice of weights, one after another. Each of them
// prefetches its own part of a later slice, so that memory is never idle while they multiply.
inline Prefetch prefetch_for_tile(const void* slice, Index bytes, Index row, Index rows) {
  const Index tiles = ceil_div(rows, kTileRows);
  const Index lead = kWeightPrefetchBytes + (tiles > 1 ? bytes / 2 : 0);
  const Index own_part = row / kTileRows * bytes / tiles;
  return {static_cast<const char*>(slice) + lead + own_part, ceil_div(sizeof(Words), tiles)};
}

// Sums `features` inputs of a panel. With `resume`, it carries on from what is in `sums`.
template <int Rows, bool Fetches, class T>
[[gnu::noinline]] void gemm_microkernel(const T* x, Index x_stride, const T* panel, Index features,
                                        bool resume, float* sums, Prefetch prefetch = {}) {
  const T* columns[kTileVectors];
  for (int v = 0; v < kTileVectors; ++v) columns[v] = panel + v * kLanes * kDepth<T>;
  Tile<Rows, kTileVectors> tile;
  tile.each([&](int r, int v, Vec& sum) {
    sum = resume ? load(sums + r * kPanelWidth + v * kLanes) : Vec{};
  });
  tile.template multiply<Fetches>(x, x_stride, columns, kPanelWidth * kDepth<T>,
                                  features / kDepth<T>, prefetch);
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
      return times_sigmoid<Out>(x, x * 1.702f);
    case Activation::kGatedSilu:
      return times_sigmoid<Out>(x, x);
    default:
      return x;
  }
}

// Adds the bias and the addend to one row's sums, activates them, and stores or accumulates them.
template <class T, class Out>
void epilogue(const LinearArgs<T, Out>& args, Index row, Index panel, const float* sums) {
  if (args.out_rows) row = args.out_rows[row];
  const bool gated = args.activation == Activation::kGatedSilu;
  const Index width = gated ? kPanelWidth / 2 : kPanelWidth;
  const Index count = min(width, args.out.cols - panel * width);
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

// For batches of a few tiles of rows, which are bound by memory: each slice of the weights is read
// once for all rows. The sums run in the same order as in `gemm_panel`, so they have the same bits.
template <class T, class Out>
void gemm_panel_streamed(const LinearArgs<T, Out>& args, Index panel) {
  constexpr Index kSliceFeatures = 32 * kDepth<T>;
  alignas(64) float sums[kStreamedRows][kPanelWidth];
  const Index rows = args.x.rows;
  for (Index start = 0; start < args.x.cols; start += kSliceFeatures) {
    const Index features = min(kSliceFeatures, args.x.cols - start);
    const T* slice = args.panels.row(panel) + start * kPanelWidth;
    for (Index row = 0; row < rows; row += kTileRows) {
      dispatch_size<kTileRows>(rows - row, [&]<int Rows>() {
        gemm_microkernel<Rows, true>(
            args.x.row(row) + start, args.x.stride, slice, features, start > 0, sums[row],
            prefetch_for_tile(slice, features * kPanelWidth * sizeof(T), row, rows));
      });
    }
  }
  for (Index row = 0; row < rows; ++row) epilogue(args, row, panel, sums[row]);
}

template <class T, class Out>
void gemm_panel(const LinearArgs<T, Out>& args, Index panel, Index first, Index end) {
  const T* weights = args.panels.row(panel);
  alignas(64) float sums[kTileRows][kPanelWidth];
  for (Index row = first; row < end; row += kTileRows) {
    const Index rows = min(kTileRows, end - row);
    dispatch_size<kTileRows>(rows, [&]<int Rows>() {
      gemm_microkernel<Rows, true>(args.x.row(row), args.x.stride, weights, args.x.cols, false,
                                   sums[0], prefetch_for_tile(weights, 0, 0, 1));
    });
    for (Index r = 0; r < rows; ++r) epilogue(args, row + r, panel, sums[r]);
  }
}

}  // namespace
}  // namespace tectum
