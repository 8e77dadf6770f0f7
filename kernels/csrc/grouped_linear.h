// The grouped GEMM of a mixture of experts. The pairs of a row and an expert are sorted by expert,
// and each expert's run of them is an ordinary linear layer. So an expert is read once or not at
// all, and a pair has the bits that `linear` would give it.
#pragma once

#include <memory>

#include "linear.h"

namespace tectum {
namespace {

// At most kBlockRows of the sorted pairs, all of one expert.
struct ExpertRun {
  Index expert, first, count;
};

// A counting sort of the pairs by expert, like vLLM's moe_align_block_size. Each expert starts a
// new tile of rows, so there are gaps between them.
struct SortedPairs {
  // Each is row * top k + its place among the row's experts.
  std::unique_ptr<std::int32_t[]> pairs;
  std::unique_ptr<Index[]> places;  // Where each pair is in `pairs`.
  std::unique_ptr<ExpertRun[]> runs;
  Index size = 0, run_count = 0;

  SortedPairs(const Matrix<std::int32_t>& ids, Index experts, Index tile_rows)
      : places(new Index[ids.rows * ids.cols]),
        runs(new ExpertRun[experts + ids.rows * ids.cols / kBlockRows]) {
    // For each expert, first how many pairs it has, and then where its next one goes.
    const std::unique_ptr<Index[]> next(new Index[experts]());
    for (Index row = 0; row < ids.rows; ++row) {
      for (Index k = 0; k < ids.cols; ++k) ++next[ids.row(row)[k]];
    }
    for (Index expert = 0; expert < experts; ++expert) {
      const Index end = size + next[expert];
      next[expert] = size;
      for (Index first = size; first < end; first += kBlockRows) {
        runs[run_count++] = {expert, first, min(kBlockRows, end - first)};
      }
      size = round_up(end, tile_rows);
    }
    pairs.reset(new std::int32_t[size]);
    for (Index row = 0, pair = 0; row < ids.rows; ++row) {
      for (Index k = 0; k < ids.cols; ++k, ++pair) {
        places[pair] = next[ids.row(row)[k]]++;
        pairs[places[pair]] = pair;
      }
    }
  }
};

template <class Product, class T, class Out>
void grouped_linear(const GroupedLinearArgs<T, Out>& args) {
  using Input = typename Product::Input;
  if (args.pairs() == 0) return;
  const LinearArgs<T, Out>& all = args.linear;
  const SortedPairs sorted(args.expert_ids, args.experts, Input::kRows);
  Input x(sorted.size, all.x.cols, all.group_size);
  const Index pairs_per_row = args.pairs() / all.x.rows;
  for_each_row(args.pairs(),
               [&](Index pair) { x.pack(sorted.places[pair], all.x.row(pair / pairs_per_row)); });

  Epilogue<Out> epilogue = all.epilogue;
  epilogue.out_rows = sorted.pairs.get();
  // Consecutive tasks are consecutive panels, so a thread streams an expert as it would a layer.
  const Index panels = all.panel_count() / args.experts;
  parallel_for(sorted.run_count * panels, [&](Index task) {
    const auto [expert, first, count] = sorted.runs[task / panels];
    compute_block<Product>(panels_of(all, expert * panels), x, {first, count, task % panels, 1},
                           epilogue);
  });
}

// Both kinds of layer, for one format of weights.
template <class Product, class T>
constexpr Products<T> make_products() {
  return {linear<Product, T, T>, linear<Product, T, float>, grouped_linear<Product, T, T>,
          grouped_linear<Product, T, float>};
}

}  // namespace
}  // namespace tectum
