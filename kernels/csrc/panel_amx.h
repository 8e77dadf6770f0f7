// The products with bfloat16 and 8-bit weights on AMX's tile registers.
//
// A panel is already in the order that the instructions read. They sum bfloat16 in their own order,
// so a single row goes through them too, and has the bits that it would have in a prefill.
#pragma once

#include "panel_int8.h"

namespace tectum {
namespace {

// A tile register has 16 rows of 64 bytes. Registers 0 to 3 hold two by two tiles of sums, 4 and 5
// hold x, and 6 and 7 hold weights.
constexpr Index kRegisterRows = 16, kAmxRows = 2 * kRegisterRows;
constexpr Index kPanelStride = 4 * kPanelWidth;  // In bytes, of the weights and of the sums.

struct alignas(64) TileConfig {
  std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileConfig kTileConfig;

// While one exists, its thread may use the tile registers. Releasing them spares the system from
// saving their 8 KiB at each switch of threads.
struct TileRegisters {
  TileRegisters() { _tile_loadconfig(&kTileConfig); }
  TileRegisters(const TileRegisters&) = delete;
  ~TileRegisters() { _tile_release(); }
};

inline void clear_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

inline void load_sums(const float* sums) {
  _tile_loadd(0, sums, kPanelStride);
  _tile_loadd(1, sums + kLanes, kPanelStride);
  _tile_loadd(2, sums + kRegisterRows * kPanelWidth, kPanelStride);
  _tile_loadd(3, sums + kRegisterRows * kPanelWidth + kLanes, kPanelStride);
}

template <class Sum>
inline void store_sums(Sum* sums) {
  _tile_stored(0, sums, kPanelStride);
  _tile_stored(1, sums + kLanes, kPanelStride);
  _tile_stored(2, sums + kRegisterRows * kPanelWidth, kPanelStride);
  _tile_stored(3, sums + kRegisterRows * kPanelWidth + kLanes, kPanelStride);
}

// The rows beyond a block's last hold anything. They reach only sums that nobody reads.
template <class RowLine, class W>
inline void load_operands(const RowLine* x, const W* weights) {
  _tile_loadd(4, x, sizeof(RowLine));
  _tile_loadd(5, x + kRegisterRows, sizeof(RowLine));
  _tile_loadd(6, weights, kPanelStride);
  _tile_loadd(7, weights + kLanes * kDepth<W>, kPanelStride);
}

struct AmxBFloat16Product {
  using Input = PackedRows<Line<BFloat16>, kAmxRows>;

  static void multiply(const Panels& panels, const Input& x, const Block& block, BlockSums& sums) {
    const TileRegisters registers;
    for_each_tile(panels, x, block, sums, kWeightBytes, kSliceLines, in_place<BFloat16>,
                  microkernel);
  }

 private:
  static constexpr Index kFeatures = Input::kFeatures, kLineWeights = kFeatures * kPanelWidth;
  static constexpr Index kWeightBytes = kLineWeights * sizeof(BFloat16);
  // Moving the sums costs as much as a line does, and these processors have 48 KiB of L1 cache.
  static constexpr Index kSliceLines = (32 << 10) / kWeightBytes;

  static void microkernel(const BFloat16* weights, Index, const TileJob<Line<BFloat16>>& job) {
    // The instructions take whole lines, and what follows a panel's last weights may be NaN.
    const Index whole = job.features / kFeatures, rest = job.features % kFeatures;
    alignas(kLineBytes) BFloat16 padded[kLineWeights];
    if (rest) {
      std::memset(padded, 0, sizeof padded);
      std::memcpy(padded, weights + whole * kLineWeights, rest * kPanelWidth * sizeof(BFloat16));
    }
    compiler_barrier();  // GCC's tile loads do not tell it that they read memory.
    const char* ahead = job.ahead;
    for (Index column = 0; column < kPanelWidth; column += 2 * kLanes) {
      job.resumes ? load_sums(job.sums + column) : clear_sums();
      for (Index line = 0; line < whole + (rest > 0); ++line) {
        for (Index i = 0; i < job.ahead_per_line / 2; i += kLineBytes)
          __builtin_prefetch(ahead + i, 0, 2);
        ahead += job.ahead_per_line / 2;
        const BFloat16* from = line < whole ? weights + line * kLineWeights : padded;
        load_operands(job.x + line * kAmxRows, from + 2 * column);
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      store_sums(job.sums + column);
    }
  }
};

// Integers add up exactly, so this gives the bits that Int8Product gives.
struct AmxInt8Product {
  using Input = PackedRows<Int8Line, kAmxRows>;

  static void multiply(const Panels& panels, const Input& x, const Block& block, BlockSums& sums) {
    const TileRegisters registers;
    const auto run = [&](const Int8Weights* weights, Index rows, TileJob<Int8Line> job) {
      if (!job.resumes) std::memset(job.sums, 0, rows * kPanelStride);
      for (; job.features > 0; job.features -= x.group_size) {
        const Index lines = ceil_div(min(x.group_size, job.features), kInt8Line);
        multiply_group(weights, lines, rows, job);
        weights += lines;
        for (Index i = 0; i < lines; ++i, job.next_line(kAmxRows)) job.prefetch_for_line<0>();
      }
    };
    for_each_tile(panels, x, block, sums, sizeof(Int8Weights), int8_slice_lines(x, block),
                  in_place<Int8Weights>, run);
  }

 private:
  static void multiply_group(const Int8Weights* weights, Index lines, Index rows,
                             const TileJob<Int8Line>& job) {
    alignas(kLineBytes) std::int32_t group[kAmxRows][kPanelWidth];
    for (Index column = 0; column < kPanelWidth; column += 2 * kLanes) {
      clear_sums();
      for (Index line = 0; line < lines; ++line) {
        load_operands(job.x + line * kAmxRows, weights[line].levels[0][column]);
        _tile_dpbsud(0, 4, 6);
        _tile_dpbsud(1, 4, 7);
        _tile_dpbsud(2, 5, 6);
        _tile_dpbsud(3, 5, 7);
      }
      store_sums(group[0] + column);
    }
    for (Index r = 0; r < rows; ++r) {
      Tile<1, kTileVectors, Ints> row;
      row.each([&](int, int v, Ints& sum) {
        sum = read_lanes<Ints>(group[r] + v * kLanes, kLanes) + job.x[r].compensation;
      });
      add_group(row, job.x + r, *weights, job.sums + r * kPanelWidth);
    }
  }
};

}  // namespace
}  // namespace tectum
