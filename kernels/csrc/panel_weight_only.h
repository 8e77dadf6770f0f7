// The GEMM of a panel of 4-bit weights, such as AWQ's, which are dequantized a slice at a time.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

// Expands part of a 4-bit group to the layout of an ordinary panel, with the precision of T.
template <class T>
void dequantize(const std::int32_t* header, const std::int32_t* words, Index features,
                Operand<T>* panel) {
  constexpr Index kStep = kDepth<Operand<T>>;
  for (Index column = 0; column < kPanelWidth; column += kLanes) {
    const Ints head = read_lanes<Ints>(header + column, kLanes);
    // A scale has 20 bits and a level has 4, so these products are exact.
    const Vec scale = (Vec)(head & ~15), offset = -__builtin_convertvector(head & 15, Vec) * scale;
    for (Index feature = 0; feature < features; feature += kInt4PerWord) {
      const std::int32_t* from = words + feature / kInt4PerWord * kPanelWidth + column;
      __builtin_prefetch(from + kWeightPrefetchBytes / sizeof *from);
      const Ints levels = read_lanes<Ints>(from, kLanes);
      const auto weight = [&](int i) {
        return multiply_add(__builtin_convertvector((levels >> 4 * i) & 15, Vec), scale, offset);
      };
#pragma GCC unroll 8
      for (int i = 0; i < kInt4PerWord; i += kStep) {
        Operand<T>* to = panel + (feature + i) * kPanelWidth + column * kStep;
        if constexpr (kStep == 1) {
          store_as_operand<T>(to, weight(i));
        } else {
          const Words pairs = to_bfloat16_pairs(weight(i), weight(i + 1));
          std::memcpy(to, &pairs, sizeof pairs);
        }
      }
    }
  }
}

// The sums run in the same order as for a panel of dequantized weights, so they have the same bits.
template <class T, class Out>
void gemm_panel_int4(const LinearArgs<T, Out>& args, const Matrix<Operand<T>>& x, Index panel,
                     Index first, Index end) {
  constexpr Index kSliceFeatures = 128;  // Small enough to stay in the L1 cache.
  alignas(64) Operand<T> slice[kSliceFeatures * kPanelWidth];
  alignas(64) float sums[kLinearTaskRows][kPanelWidth];
  const Index group_words = (1 + args.group_size / kInt4PerWord) * kPanelWidth;
  for (Index start = 0, features = 0; start < x.cols; start += features) {
    const Index within = start % args.group_size;
    const std::int32_t* header = args.words.row(panel) + start / args.group_size * group_words;
    features = min(kSliceFeatures, args.group_size - within);
    dequantize<T>(header, header + (1 + within / kInt4PerWord) * kPanelWidth, features, slice);
    for (Index row = first; row < end; row += kTileRows) {
      dispatch_size<kTileRows>(end - row, [&]<int Rows>() {
        gemm_microkernel<Rows, false>(x.row(row) + start, x.stride, slice, features, start > 0,
                                      sums[row - first]);
      });
    }
  }
  for (Index row = first; row < end; ++row) epilogue(args, row, panel, sums[row - first]);
}

}  // namespace
}  // namespace tectum
