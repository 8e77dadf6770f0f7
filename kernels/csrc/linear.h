// A linear layer: a GEMM on packed weights, with a task for each block of rows and panels.
#pragma once

#include "epilogue.h"
#include "rowwise.h"
#include "thread_memory.h"

namespace tectum {
namespace {

// The input is packed this much at a time, so that it is still in a cache when it is multiplied.
constexpr Index kSlabBytes = 4 << 20;

// The weights from panel `first` on.
template <class T, class Out>
Panels panels_of(const LinearArgs<T, Out>& args, Index first = 0) {
  if (args.format == WeightFormat::kPlain) return {args.panels, first};
  return {args.words, first};
}

template <class Product, class Out>
void compute_block(const Panels& panels, const typename Product::Input& x, const Block& block,
                   const Epilogue<Out>& epilogue) {
  BlockSums& sums = thread_memory<BlockSums>();
  Product::multiply(panels, x, block, sums);
  finish_block(epilogue, block, sums);
}

// `most_tasks` is how many there would be with one panel each.
inline Index panels_per_block(Index rows, Index most_tasks) {
  const Index affordable = max(1, most_tasks / worthwhile_tasks());
  if (rows > kStreamedRows) return min(affordable, kBlockPanels);
  // A few rows wait for memory, which is read fastest from one end to the other.
  return min(affordable, rows <= kPairedRows ? 2 : 1);
}

template <class Product, class T, class Out>
void multiply_slab(const LinearArgs<T, Out>& args) {
  using Input = typename Product::Input;
  const Index rows = args.x.rows, panels = args.panel_count();
  Input x(rows, args.x.cols, args.group_size);
  for_each_row(rows, [&](Index row) { x.pack(row, args.x.row(row)); });

  const Index row_blocks = ceil_div(rows, kBlockRows);
  const Index block_rows = round_up(ceil_div(rows, row_blocks), max(kTileRows, Input::kRows));
  const Index block_panels = panels_per_block(rows, row_blocks * panels);
  const Index panel_blocks = ceil_div(panels, block_panels);
  parallel_for(ceil_div(rows, block_rows) * panel_blocks, [&](Index task) {
    const Index row = task / panel_blocks * block_rows, panel = task % panel_blocks * block_panels;
    const Block block{row, min(block_rows, rows - row), panel, min(block_panels, panels - panel)};
    compute_block<Product>(panels_of(args), x, block, args.epilogue);
  });
}

template <class Product, class T, class Out>
void linear(const LinearArgs<T, Out>& args) {
  using Input = typename Product::Input;
  if (args.x.rows == 0) return;
  const Index row_bytes = ceil_div(args.x.cols, Input::kFeatures) * Input::kLineSize;
  const Index slabs = ceil_div(args.x.rows, round_up(ceil_div(kSlabBytes, row_bytes), kBlockRows));
  const Index slab_rows = round_up(ceil_div(args.x.rows, slabs), Input::kRows);
  for (Index first = 0; first < args.x.rows; first += slab_rows) {
    LinearArgs<T, Out> slab = args;
    slab.x.data = args.x.row(first);
    slab.x.rows = min(slab_rows, args.x.rows - first);
    slab.epilogue.out.data = args.epilogue.out.row(first);
    slab.epilogue.addend.data = args.epilogue.addend.row(first);
    multiply_slab<Product>(slab);
  }
}

}  // namespace
}  // namespace tectum
