// The product with float32 or bfloat16 weights.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

// With `Streams`, the weights come from memory, and otherwise from the L1 cache.
template <int Rows, bool Streams, class X, class W>
[[gnu::noinline]] void gemm_microkernel(const W* weights, TileJob<Line<X>> job) {
  constexpr Index kFeatures = Line<X>::kFeatures, kSteps = kFeatures / kDepth<W>;
  Tile<Rows, kTileVectors> tile;
  tile.clear();
  if (job.resumes) tile.load_from(job.sums, kPanelWidth);
  const auto multiply = [&](Index steps) __attribute__((always_inline)) {
    const W* columns[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) columns[v] = weights + v * kLanes * kDepth<W>;
    tile.template multiply<Streams>(job.x->values, kFeatures, columns, kPanelWidth * kDepth<W>,
                                    steps, job.prefetch_with_steps(kSteps));
  };
  for (; job.features >= kFeatures; job.features -= kFeatures) {
    if (!Streams) job.template prefetch_for_line<Rows>();
    multiply(kSteps);
    weights += kFeatures * kPanelWidth;
    job.next_line(kTileRows);
  }
  multiply(job.features / kDepth<W>);
  tile.store_to(job.sums, kPanelWidth);
}

template <class T>
struct PlainProduct {
  using X = Operand<T>;
  using Input = PackedRows<Line<X>, kTileRows>;

  static void multiply(const Panels& panels, const Input& x, const Block& block, BlockSums& sums) {
    constexpr bool kWidens = !std::is_same_v<T, X>;
    if (block.rows <= (kWidens ? kTileRows : kStreamedRows)) {
      const Index lines = slice_lines(block, kWeightBytes);
      for_each_tile(panels, x, block, sums, kWeightBytes, lines, in_place<T>, run<true, T>);
    } else if constexpr (kWidens) {
      // Each slice is widened once for all the block's rows.
      alignas(kLineBytes) float widened[kSliceBytes / sizeof(float)];
      const auto widen = [&](const char* weights, Index features) {
        widen_lines(reinterpret_cast<const T*>(weights), features / 2, kPanelWidth, widened);
        return widened;
      };
      constexpr Index kLines = kSliceBytes / (2 * kWeightBytes);
      for_each_tile(panels, x, block, sums, kWeightBytes, kLines, widen, run<false, float>);
    } else {
      const Index lines = slice_lines(block, kWeightBytes);
      for_each_tile(panels, x, block, sums, kWeightBytes, lines, in_place<T>, run<false, T>);
    }
  }

 private:
  static constexpr Index kWeightBytes = Input::kFeatures * kPanelWidth * sizeof(T);

  template <bool Streams, class W>
  static constexpr auto run = [](const W* weights, Index rows, const TileJob<Line<X>>& job) {
    dispatch_size<kTileRows>(rows,
                             [&]<int Rows>() { gemm_microkernel<Rows, Streams>(weights, job); });
  };
};

}  // namespace
}  // namespace tectum
