// The grouped GEMM of a mixture of experts. The pairs of a row and an expert are sorted by expert,
// and each expert's run of them is an ordinary linear layer. So an expert is read once or not at
// all, and a pair has the bits that `linear` would give it.
#pragma once

#include <memory>

#include "linear.h"

namespace tectum {
namespace {

// At most kLinearTaskRows of the sorted pairs, all of one expert.
struct ExpertRun {
  Index expert, first, count;
};

// A counting sort of the pairs by expert, like vLLM's moe_align_block_size.
struct SortedPairs {
  std::unique_ptr<std::int32_t[]>
      pairs;  // Each is row * top k + its place among the row's experts.
  std::unique_ptr<ExpertRun[]> runs;
  Index run_count = 0;

  SortedPairs(const Matrix<std::int32_t>& ids, Index experts)
      : pairs(new std::int32_t[ids.rows * ids.cols]),
        runs(new ExpertRun[experts + ids.rows * ids.cols / kLinearTaskRows]) {
    // For each expert, first how many pairs it has, and then where its next one goes.
    const std::unique_ptr<Index[]> places(new Index[experts]());
    for (Index row = 0; row < ids.rows; ++row) {
      for (Index k = 0; k < ids.cols; ++k) ++places[ids.row(row)[k]];
    }
    for (Index expert = 0, first = 0; expert < experts; ++expert) {
      const Index end = first + places[expert];
      places[expert] = first;
      for (; first < end; first = min(end, first + kLinearTaskRows)) {
        runs[run_count++] = {expert, first, min(kLinearTaskRows, end - first)};
      }
    }
    for (Index row = 0; row < ids.rows; ++row) {
      for (Index k = 0; k < ids.cols; ++k) pairs[places[ids.row(row)[k]]++] = row * ids.cols + k;
    }
  }
};

// The input of each pair, in sorted order, because a register tile reads evenly spaced rows.
template <class To, class T>
std::unique_ptr<To[]> gather_rows(const Matrix<T>& x, const SortedPairs& sorted, Index pairs) {
  std::unique_ptr<To[]> gathered(new To[pairs * x.cols]);
  const Index pairs_per_row = pairs / x.rows;
  for_each_row(pairs, [&](Index i) {
    const T* row = x.row(sorted.pairs[i] / pairs_per_row);
    if constexpr (std::is_same_v<T, Int8Group>) {
      std::memcpy(&gathered[i * x.cols], row, x.cols * sizeof(T));
    } else {
      copy_as_operand(row, x.cols, &gathered[i * x.cols]);
    }
  });
  return gathered;
}

template <class T, class Out>
void grouped_linear(const GroupedLinearArgs<T, Out>& args) {
  if (args.pairs() == 0) return;
  const LinearArgs<T, Out>& all = args.linear;
  const Index features = all.x.cols, groups = ceil_div(features, kInt8Group);
  const SortedPairs sorted(args.expert_ids, args.experts);
  // Only one of the two inputs is made. For 8-bit weights, a row is quantized once for all its
  // pairs.
  std::unique_ptr<Operand<T>[]> plain;
  std::unique_ptr<Int8Group[]> quantized;
  if (all.format == WeightFormat::kInt8) {
    const auto rows = quantize_rows(all.x);
    const Matrix<Int8Group> matrix{rows.get(), all.x.rows, groups, groups};
    quantized = gather_rows<Int8Group>(matrix, sorted, args.pairs());
  } else {
    plain = gather_rows<Operand<T>>(all.x, sorted, args.pairs());
  }

  // Consecutive tasks are consecutive panels, so a thread streams an expert as it would a layer.
  const Index panels = all.panel_count() / args.experts;
  parallel_for(sorted.run_count * panels, [&](Index task) {
    const auto [expert, first, count] = sorted.runs[task / panels];
    LinearArgs<T, Out> one = all;
    one.x.rows = count;
    const Matrix<Operand<T>> x{plain ? &plain[first * features] : nullptr, count, features,
                               features};
    one.panels.data = all.panels.row(expert * panels);
    one.words.data = all.words.row(expert * panels);
    one.out_rows = &sorted.pairs[first];
    multiply_panel(one, x, quantized ? &quantized[first * groups] : nullptr, task % panels, 0,
                   count);
  });
}

}  // namespace
}  // namespace tectum
