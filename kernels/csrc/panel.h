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
[[gnu::noinline]] void gemm_microkernel(const Operand<T>* x, Index x_stride, const T* panel,
                                        Index features, bool resume, float* sums,
                                        Prefetch prefetch = {}) {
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
    case Activation::kGatedGeluTanh:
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
  const bool gated = is_gated(args.activation);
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
void gemm_panel_streamed(const LinearArgs<T, Out>& args, const Matrix<Operand<T>>& x, Index panel) {
  constexpr Index kSliceFeatures = 32 * kDepth<T>;
  alignas(64) float sums[kStreamedRows][kPanelWidth];
  const Index rows = x.rows;
  for (Index start = 0; start < x.cols; start += kSliceFeatures) {
    const Index features = min(kSliceFeatures, x.cols - start);
    const T* slice = args.panels.row(panel) + start * kPanelWidth;
    for (Index row = 0; row < rows; row += kTileRows) {
      dispatch_size<kTileRows>(rows - row, [&]<int Rows>() {
        gemm_microkernel<Rows, true>(
            x.row(row) + start, x.stride, slice, features, start > 0, sums[row],
            prefetch_for_tile(slice, features * kPanelWidth * sizeof(T), row, rows));
      });
    }
  }
  for (Index row = 0; row < rows; ++row) epilogue(args, row, panel, sums[row]);
}

// Like `gemm_microkernel`, for a slice that is in the L1 cache already. The rows of x are too short
// for the hardware prefetcher, so it fetches those of the next tile. For each cache line of x it
// also fetches `prefetch.spacing` bytes of weights.
template <int Rows>
[[gnu::noinline]] void gemm_slice(const float* x, Index x_stride, const float* slice,
                                  Index features, bool resume, float* sums, Prefetch prefetch) {
  Tile<Rows, kTileVectors> tile;
  tile.each([&](int r, int v, Vec& sum) {
    sum = resume ? load(sums + r * kPanelWidth + v * kLanes) : Vec{};
  });
  const auto multiply = [&](Index start, Index steps) __attribute__((always_inline)) {
    const float* columns[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) columns[v] = slice + start * kPanelWidth + v * kLanes;
    tile.multiply(x + start, x_stride, columns, kPanelWidth, steps);
  };
  Index start = 0;
  for (; start + kLineFloats <= features; start += kLineFloats) {
    for (int r = 0; r < Rows; ++r) __builtin_prefetch(x + (Rows + r) * x_stride + start);
    for (Index i = 0; i < prefetch.spacing; i += kLineBytes)
      __builtin_prefetch(prefetch.start + i, 0, 2);
    prefetch.start += prefetch.spacing;
    multiply(start, kLineFloats);
  }
  multiply(start, features - start);
  tile.store_to(sums, kPanelWidth);
}

// For builds that widen bfloat16: each slice of the weights is widened once, into the L1 cache, for
// all of a task's rows. The sums run in the same order as in `gemm_panel`.
template <class Out>
void gemm_panel_widened(const LinearArgs<BFloat16, Out>& args, const Matrix<float>& x, Index panel,
                        Index first, Index end) {
  constexpr Index kSliceFeatures = 16384 / sizeof(float) / kPanelWidth;
  alignas(64) float widened[kSliceFeatures * kPanelWidth];
  alignas(64) float sums[kLinearTaskRows][kPanelWidth];
  const Index tiles = ceil_div(end - first, kTileRows);
  for (Index start = 0; start < x.cols; start += kSliceFeatures) {
    const Index features = min(kSliceFeatures, x.cols - start);
    const BFloat16* slice = args.panels.row(panel) + start * kPanelWidth;
    widen_lines(slice, features / 2, kPanelWidth, widened);
    // Each tile fetches its own part of the next slice.
    const char* next = reinterpret_cast<const char*>(slice + features * kPanelWidth);
    const Index part = features * kPanelWidth * sizeof(BFloat16) / tiles;
    for (Index row = first; row < end; row += kTileRows, next += part) {
      const Prefetch prefetch{next, ceil_div(kLineFloats * kPanelWidth * sizeof(BFloat16), tiles)};
      dispatch_size<kTileRows>(end - row, [&]<int Rows>() {
        gemm_slice<Rows>(x.row(row) + start, x.stride, widened, features, start > 0,
                         sums[row - first], prefetch);
      });
    }
  }
  for (Index row = first; row < end; ++row) epilogue(args, row, panel, sums[row - first]);
}

template <class T, class Out>
void gemm_panel(const LinearArgs<T, Out>& args, const Matrix<Operand<T>>& x, Index panel,
                Index first, Index end) {
  const T* weights = args.panels.row(panel);
  alignas(64) float sums[kTileRows][kPanelWidth];
  for (Index row = first; row < end; row += kTileRows) {
    const Index rows = min(kTileRows, end - row);
    dispatch_size<kTileRows>(rows, [&]<int Rows>() {
      gemm_microkernel<Rows, true>(x.row(row), x.stride, weights, x.cols, false, sums[0],
                                   prefetch_for_tile(weights, 0, 0, 1));
    });
    for (Index r = 0; r < rows; ++r) epilogue(args, row + r, panel, sums[r]);
  }
}

}  // namespace
}  // namespace tectum
