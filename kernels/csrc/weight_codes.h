// Decodes 4-bit and FP8 weights to operands of a product. Every code is exact in bfloat16, because
// its group's scale is left for later. ops.h describes the layouts.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

// The bits of a float that is one signed byte of each lane, times kTopByteFactor.
inline Words byte_as_float(Words bytes, int byte) {
  return (Words) __builtin_convertvector(to_top_byte(bytes, byte), Vec);
}

// Two floats that are exact in bfloat16, as a pair of them.
inline Words as_pair(Words first, Words second) { return first >> 16 | second; }

// For builds with lookups: the bfloat16 values that the arithmetic of the others gives.
struct CodeTables {
  std::uint16_t levels[32] = {};  // By the low five bits of a signed byte.
  std::uint8_t fp8_low[128] = {}, fp8_high[128] = {};

  constexpr CodeTables() {
    const auto bits = [](float value) { return __builtin_bit_cast(std::uint32_t, value) >> 16; };
    for (int level = -16; level < 16; ++level) levels[level & 31] = bits(level * kTopByteFactor);
    for (int code = 0; code < 128; ++code) {
      const int exponent = code >> 3, steps = exponent ? (8 + code % 8) << (exponent - 1) : code;
      const std::uint32_t value = bits(steps * 0x1p-9f / kFp8Factor);
      fp8_low[code] = value & 0xFF;
      fp8_high[code] = value >> 8;
    }
  }
};
alignas(64) constexpr CodeTables kCodeTables;

// Both classes read a group of a panel, from its header on. `decode` calls use(step, v, operand)
// for one line, where an operand is vector v of the panel at kDepth<X> features. Steps ascend for
// each v. An operand times `scale` is a weight.

class Int4Codes {
 public:
  static constexpr Index kBits = 4;

  Int4Codes() = default;
  explicit Int4Codes(const std::int32_t* header) {
    for (int v = 0; v < kTileVectors; ++v) {
      zero_points_[v] = (Int8s)((read_lanes<Words>(header + v * kLanes, kLanes) & 15) * 0x01010101);
    }
  }

  static Vec scale(const std::int32_t* header, int v) {
    return (Vec)(read_lanes<Words>(header + v * kLanes, kLanes) & ~15u) * (1 / kTopByteFactor);
  }

  template <class X, class Use>
  [[gnu::always_inline]] void decode(const std::int32_t* line, const Use& use) const {
    Words centred[2][kTileVectors];  // Bytes of level - zero, from the low nibbles and the high.
#pragma GCC unroll 8
    for (int v = 0; v < kTileVectors; ++v) {
      const Words levels = read_lanes<Words>(line + v * kLanes, kLanes);
      centred[0][v] = (Words)((Int8s)(levels & 0x0F0F0F0F) - zero_points_[v]);
      centred[1][v] = (Words)((Int8s)(levels >> 4 & 0x0F0F0F0F) - zero_points_[v]);
    }
#pragma GCC unroll 8
    for (int step = 0; step < kLineFeatures / kDepth<X>; ++step) {
      const int pair = step * kDepth<X> / 2;
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) {
        const Words bytes = centred[pair % 2][v];
        if constexpr (std::is_same_v<X, float>) {
          use(step, v, byte_as_float(bytes, pair / 2 + step % 2 * 2));
        } else if constexpr (kHasTableLookup) {
          use(step, v, look_up_halves(bytes >> 8 * (pair / 2), kCodeTables.levels));
        } else {
          use(step, v, as_pair(byte_as_float(bytes, pair / 2), byte_as_float(bytes, pair / 2 + 2)));
        }
      }
    }
  }

 private:
  Int8s zero_points_[kTileVectors];
};

class Fp8Codes {
 public:
  static constexpr Index kBits = 8;

  Fp8Codes() = default;
  explicit Fp8Codes(const std::int32_t*) {}

  static Vec scale(const std::int32_t* header, int v) {
    return read_lanes<Vec>(header + v * kLanes, kLanes) * kFp8Factor;
  }

  template <class X, class Use>
  [[gnu::always_inline]] void decode(const std::int32_t* line, const Use& use) const {
    if constexpr (kHasTableLookup && kDepth<X> == 2) {
      look_up(line, use);
    } else {
      widen<X>(line, use);
    }
  }

 private:
  // A vector of codes holds two steps of one vector of the panel.
  template <class Use>
  [[gnu::always_inline]] static void look_up(const std::int32_t* line, const Use& use) {
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kTileVectors; ++i) {
      const Words codes = read_lanes<Words>(line + i * kLanes, kLanes);
      const Words low = look_up_bytes(codes, kCodeTables.fp8_low);
      const Words high = look_up_bytes(codes, kCodeTables.fp8_high) | (codes & 0x80808080);
      use(i / kTileVectors * 2, i % kTileVectors, join_bytes(low, high, 0));
      use(i / kTileVectors * 2 + 1, i % kTileVectors, join_bytes(low, high, 1));
    }
  }

  template <class X, class Use>
  [[gnu::always_inline]] static void widen(const std::int32_t* line, const Use& use) {
    const Fp8* codes = reinterpret_cast<const Fp8*>(line);
#pragma GCC unroll 8
    for (int step = 0; step < kLineFeatures / kDepth<X>; ++step) {
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; v += kFp8Vectors) {
        Vec values[kDepth<X>][kFp8Vectors];
        for (int i = 0; i < kDepth<X>; ++i) {
          widen_fp8<false>(codes + (step * kDepth<X> + i) * kPanelWidth + v * kLanes, values[i]);
        }
        for (int i = 0; i < kFp8Vectors; ++i) {
          if constexpr (std::is_same_v<X, float>) {
            use(step, v + i, (Words)values[0][i]);
          } else {
            use(step, v + i, as_pair((Words)values[0][i], (Words)values[1][i]));
          }
        }
      }
    }
  }
};

}  // namespace
}  // namespace tectum
