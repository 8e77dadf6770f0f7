// What follows a linear layer's product: the bias, the addend, the activation and the residual.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

template <Activation Kind, class Out>
[[gnu::always_inline]] inline Vec activate(Vec x) {
  switch (Kind) {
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

// A row's results are written together, across the panels of the block.
template <Activation Kind, class Out>
void finish_rows(const Epilogue<Out> args, const Block block, const BlockSums& sums) {
  constexpr Index kWidth = is_gated(Kind) ? kPanelWidth / 2 : kPanelWidth;
  for (Index r = 0; r < block.rows; ++r) {
    const Index row = args.out_rows ? args.out_rows[block.first_row + r] : block.first_row + r;
    for (Index p = 0; p < block.panels; ++p) {
      const Index panel = block.first_panel + p, start = panel * kWidth;
      const auto finish = [&](Index column, Index count) __attribute__((always_inline)) {
        const auto total = [&](Index half) {
          Vec sum = load(sums.of_panel[p][r] + half * kWidth + column);
          if (args.bias.rows) sum += load(args.bias.row(panel) + half * kWidth + column);
          if (args.addend.rows)
            sum += load(args.addend.row(row) + half * args.out.cols + start + column, count);
          return sum;
        };
        Out* out = args.out.row(row) + start + column;
        Vec value = activate<Kind, Out>(total(0));
        if (is_gated(Kind)) value *= total(1);
        if (args.accumulate) value += load(out, count);
        store(out, value, count);
      };
      const Index count = args.out.cols - start;
      if (count >= kWidth) [[likely]] {
#pragma GCC unroll 4
        for (Index column = 0; column < kWidth; column += kLanes) finish(column, kLanes);
      } else {
        for (Index column = 0; column < count; column += kLanes) finish(column, count - column);
      }
    }
  }
}

template <class Out>
void finish_block(const Epilogue<Out>& args, const Block& block, const BlockSums& sums) {
  constexpr int kKinds = int(Activation::kGatedGeluTanh) + 1;
  dispatch_size<kKinds>(int(args.activation) + 1, [&]<int Number>() {
    finish_rows<Activation(Number - 1)>(args, block, sums);
  });
}

}  // namespace
}  // namespace tectum
