// How a linear layer is cut up to suit the caches, as in BLIS.
//
// A *panel* is as many output columns as a register tile holds. A task takes a *block* of rows and
// panels, whose inputs and sums stay in the L2 cache. It goes through the input features a *slice*
// at a time, and a slice of one panel stays in a cache while every tile of rows passes it.
// None of this changes the order in which a result is summed, so a row has the same bits in any
// batch.
//
// A *product* is a class that does this for one format of weights. It names its `Input`, and has
//   static void multiply(const Panels&, const Input&, const Block&, BlockSums&);
#pragma once

#include "packed_rows.h"

namespace tectum {
namespace {

constexpr Index kPanelWidth = kTileVectors * kLanes;
constexpr Index kBlockRows = 192, kBlockPanels = 128 / kPanelWidth;
// Weights that are multiplied where they lie can come from the L2 cache, so their slices are long.
constexpr Index kSliceBytes = 128 << 10;
// Up to this many rows, reading the weights takes about as long as multiplying by them.
constexpr Index kStreamedRows = 8 * kTileRows;
constexpr Index kStreamedSliceBytes = 8192, kWeightPrefetchBytes = 4096;
// So few rows of a narrow panel are too few chains of multiply-adds to keep up with memory.
// They take two panels at a time.
constexpr Index kPairedRows = kPanelWidth <= 16 ? 2 : 0;

// A layer's weights, in any format.
struct Panels {
  const char* start;
  Index stride;

  template <class W>
  Panels(const Matrix<W>& panels, Index first)
      : start(reinterpret_cast<const char*>(panels.row(first))),
        stride(panels.stride * sizeof(W)) {}

  const char* at(Index panel) const { return start + panel * stride; }
};

struct Block {
  Index first_row, rows, first_panel, panels;
};

struct alignas(kLineBytes) BlockSums {
  float of_panel[kBlockPanels][kBlockRows][kPanelWidth];
};

// What a microkernel needs for one tile of rows and one slice of a panel.
template <class RowLine>
struct TileJob {
  const RowLine* x;
  Index tile_stride;  // The next tile's x is this far on.
  Index features;
  bool resumes;  // Whether to carry on from what is in `sums`.
  float* sums;
  // The tiles of a block share the fetching of later weights, so that memory is never idle while
  // they multiply. This one's part starts here, and has so many bytes for each line of x.
  const char* ahead;
  Index ahead_per_line;

  // For `Tile::multiply`, which then spreads the part of one line over its steps.
  Prefetch prefetch_with_steps(Index steps) const {
    return {ahead, ceil_div(ahead_per_line, steps * kTileVectors)};
  }

  // For a block of many rows, where a tile's part is small, and x is not in the L1 cache. Its
  // runs are too short for the hardware prefetcher.
  template <int Rows>
  [[gnu::always_inline]] void prefetch_for_line() const {
#pragma GCC unroll 8
    for (Index i = 0; i < Rows * Index{sizeof(RowLine)}; i += kLineBytes)
      __builtin_prefetch(reinterpret_cast<const char*>(x + tile_stride) + i);
    for (Index i = 0; i < ahead_per_line; i += kLineBytes) __builtin_prefetch(ahead + i, 0, 2);
  }

  void next_line(Index tile_rows) {
    x += tile_rows;
    ahead += ahead_per_line;
  }
};

// The lines in a slice, if each takes so many bytes of weights.
inline Index slice_lines(const Block& block, Index line_bytes) {
  return ceil_div(block.rows <= kStreamedRows ? kStreamedSliceBytes : kSliceBytes, line_bytes);
}

// For each slice of each panel, calls prepare(weights, features), and then with its result
// multiply(prepared, rows, job) for each tile. A line of x meets `line_bytes` of a panel.
template <class Input, class Prepare, class Multiply>
void for_each_tile(const Panels& panels, const Input& x, const Block& block, BlockSums& sums,
                   Index line_bytes, Index slice_lines, const Prepare& prepare,
                   const Multiply& multiply) {
  const Index tiles = ceil_div(block.rows, Input::kRows);
  const Index ahead_per_line = ceil_div(line_bytes, tiles);
  if (block.rows <= kTileRows) slice_lines = x.lines;  // Nothing is used twice.
  for (Index line = 0; line < x.lines; line += slice_lines) {
    const Index lines = min(slice_lines, x.lines - line);
    const Index features = min(lines * Input::kFeatures, x.features - line * Input::kFeatures);
    const char* first = panels.at(block.first_panel) + line * line_bytes;
    for (Index panel = 0; panel < block.panels; ++panel) {
      const char* weights = first + panel * panels.stride;
      // What is fetched meanwhile is the slice that comes next. A few rows pass a slice so quickly
      // that they look further ahead, and one tile fetches from within its own panel.
      const char* ahead = weights + panels.stride;
      if (panel == block.panels - 1) {
        const bool is_last = line + lines == x.lines;
        ahead = is_last ? panels.at(block.first_panel + block.panels) : first + lines * line_bytes;
      }
      if (block.rows <= kStreamedRows && block.panels == 1) ahead += kStreamedSliceBytes;
      if (block.rows <= kTileRows) ahead = weights + kWeightPrefetchBytes;
      const auto prepared = prepare(weights, features);
      for (Index row = 0; row < block.rows; row += Input::kRows) {
        multiply(prepared, min(Input::kRows, block.rows - row),
                 TileJob{x.at(block.first_row + row, line), x.tile_stride, features, line > 0,
                         sums.of_panel[panel][row], ahead, ahead_per_line});
        ahead += lines * ahead_per_line;
      }
    }
  }
}

// A `prepare` for weights that are multiplied where they lie.
template <class W>
const W* in_place(const char* weights, Index) {
  return reinterpret_cast<const W*>(weights);
}

}  // namespace
}  // namespace tectum
