// The input of a linear layer, converted once to the type and the order in which it is multiplied.
#pragma once

#include <memory>

#include "tile.h"

namespace tectum {
namespace {

// As many consecutive features of one row as fill a cache line. A row's last line ends in zeros.
template <class X>
struct alignas(kLineBytes) Line {
  static constexpr Index kFeatures = kLineBytes / sizeof(X);
  X values[kFeatures];

  // Writes a whole row, whose lines are `stride` apart.
  template <class T>
  static void pack(const T* x, Index count, Index /*group_size*/, Line* to, Index stride) {
    for (; count >= kFeatures; count -= kFeatures, x += kFeatures, to += stride)
      copy_as_operand(x, kFeatures, to->values);
    if (count == 0) return;
    *to = {};
    copy_as_operand(x, count, to->values);
  }
};

// The layout is [tile][line][row of the tile], so a register tile reads one run of memory.
template <class RowLine, Index TileRows>
class PackedRows {
 public:
  static constexpr Index kRows = TileRows, kFeatures = RowLine::kFeatures;
  static constexpr Index kLineSize = sizeof(RowLine);
  const Index features, group_size, lines;
  // With a line of padding, tiles whose length is a power of two do not evict each other.
  const Index tile_stride = lines * kRows + 1;

  PackedRows(Index rows, Index features, Index group_size)
      : features(features),
        group_size(group_size),
        lines(ceil_div(features, kFeatures)),
        memory_(new RowLine[ceil_div(rows, kRows) * tile_stride]) {}

  template <class T>
  void pack(Index row, const T* x) {
    RowLine::pack(x, features, group_size, &memory_[row / kRows * tile_stride + row % kRows],
                  kRows);
  }

  // `row` is the first of a tile.
  const RowLine* at(Index row, Index line) const {
    return &memory_[row / kRows * tile_stride + line * kRows];
  }

 private:
  const std::unique_ptr<RowLine[]> memory_;
};

}  // namespace
}  // namespace tectum
