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

  template <class T>
  void pack(const T* x, Index count) {
    if (count >= kFeatures) [[likely]]
      return copy_as_operand(x, kFeatures, values);
    *this = {};
    copy_as_operand(x, count, values);
  }
};

// The layout is [tile][line][row of the tile], so a register tile reads one run of memory.
template <class RowLine, Index TileRows>
class PackedRows {
 public:
  static constexpr Index kRows = TileRows, kFeatures = RowLine::kFeatures;
  static constexpr Index kLineSize = sizeof(RowLine);
  const Index features, lines;
  // With a line of padding, tiles whose length is a power of two do not evict each other.
  const Index tile_stride = lines * kRows + 1;

  PackedRows(Index rows, Index features)
      : features(features),
        lines(ceil_div(features, kFeatures)),
        memory_(new RowLine[ceil_div(rows, kRows) * tile_stride]) {}

  template <class T>
  void pack(Index row, const T* x) {
    RowLine* to = &memory_[row / kRows * tile_stride + row % kRows];
    for (Index i = 0; i < features; i += kFeatures, to += kRows) to->pack(x + i, features - i);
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
