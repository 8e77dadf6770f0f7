// The product with float32 or bfloat16 weights.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

// Without a bfloat16 dot product: for more rows than this, widening a slice once is quicker than
// widening it for each tile. The floats take half of the L1 cache.
constexpr Index kMostRowsWidenedInRegisters = 4 * kTileRows, kWidenedSliceBytes = 16 << 10;

// With `Streams`, the weights come from memory, and otherwise from a cache.
template <int Rows, bool Streams, class X, class W>
[[gnu::noinline]] void gemm_microkernel(const W* weights, const TileJob<Line<X>>& given) {
  TileJob job = given;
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

// Two panels side by side, for twice the chains.
template <int Rows, class X, class W>
[[gnu::noinline]] void gemm_panel_pair(const W* left, const W* right, const Line<X>* x,
                                       Index features, BlockSums& sums) {
  constexpr Index kFeatures = Line<X>::kFeatures, kLineWeights = kFeatures * kPanelWidth;
  Tile<Rows, 2 * kTileVectors> tile;
  tile.clear();
  // The two are read side by side, but the next two are fetched in the order in which they lie.
  const char* ahead = reinterpret_cast<const char*>(right + (right - left));
  const auto multiply = [&](Index steps) __attribute__((always_inline)) {
    const W* columns[2 * kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) {
      columns[v] = left + v * kLanes * kDepth<W>;
      columns[kTileVectors + v] = right + v * kLanes * kDepth<W>;
    }
    tile.template multiply<true>(x->values, kFeatures, columns, kPanelWidth * kDepth<W>, steps,
                                 {ahead, sizeof(Words)});
  };
  for (; features >= kFeatures; features -= kFeatures, x += kTileRows) {
    multiply(kFeatures / kDepth<W>);
    left += kLineWeights;
    right += kLineWeights;
    ahead += 2 * kLineWeights * sizeof(W);
  }
  multiply(features / kDepth<W>);
  tile.each([&](int r, int v, Vec& sum) {
    store(sums.of_panel[v / kTileVectors][r] + v % kTileVectors * kLanes, sum);
  });
}

template <class T>
struct PlainProduct {
  using X = Operand<T>;
  using Input = PackedRows<Line<X>, kTileRows>;

  static void multiply(const Panels& panels, const Input& x, const Block& block, BlockSums& sums) {
    constexpr bool kWidens = !std::is_same_v<T, X>;
    if constexpr (kPairedRows > 0) {
      if (block.rows <= kPairedRows && block.panels == 2) {
        return dispatch_size<kPairedRows>(block.rows, [&]<int Rows>() {
          gemm_panel_pair<Rows>(in_place<T>(panels.at(block.first_panel), 0),
                                in_place<T>(panels.at(block.first_panel + 1), 0),
                                x.at(block.first_row, 0), x.features, sums);
        });
      }
    }
    if (block.rows <= (kWidens ? kMostRowsWidenedInRegisters : kStreamedRows)) {
      const Index lines = slice_lines(block, kWeightBytes);
      for_each_tile(panels, x, block, sums, kWeightBytes, lines, in_place<T>, run<true, T>);
    } else if constexpr (kWidens) {
      // Each slice is widened once for all the block's rows.
      alignas(kLineBytes) float widened[kWidenedSliceBytes / sizeof(float)];
      const auto widen = [&](const char* weights, Index features) {
        widen_lines(reinterpret_cast<const T*>(weights), features / 2, kPanelWidth, widened);
        return widened;
      };
      constexpr Index kLines = kWidenedSliceBytes / (2 * kWeightBytes);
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
