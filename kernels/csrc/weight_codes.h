// Decodes 4-bit and FP8 weights to operands of a product. Every code is exact in bfloat16, because
// its group's scale is left for later. ops.h describes the layouts.
#pragma once

#include "panel.h"

namespace tectum {
namespace {

template <class X>
constexpr bool kLooksUp = kHasTableLookup && kDepth<X> == 2;
// Lookups decode a whole line at once, and arithmetic a step at a time.
template <class X>
constexpr int kLineParts = kLooksUp<X> ? 1 : kLineFeatures / kDepth<X>;

// Two floats that are exact in bfloat16, as a pair of them.
inline Words as_pair(Vec first, Vec second) { return (Words)first >> 16 | (Words)second; }

// For builds with lookups: the bfloat16 values that the arithmetic of the others gives.
struct CodeTables {
  std::uint16_t levels[32] = {};  // By the low five bits of a signed byte.
  std::uint8_t fp8_low[128] = {}, fp8_high[128] = {};

  constexpr CodeTables() {
    const auto bits = [](float value) { return __builtin_bit_cast(std::uint32_t, value) >> 16; };
    for (int level = -16; level < 16; ++level) levels[level & 31] = bits(level);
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
// for one part of a line, where an operand is vector v of the panel at kDepth<X> features. Steps
// ascend for each v. An operand times `scale` is a weight.

class Int4Codes {
 public:
  static constexpr Index kBits = 4;

  Int4Codes() = default;
  explicit Int4Codes(const std::int32_t* header) {
    // If GCC knew this constant, it would set the exponent after each mask, instead of once.
    std::uint32_t high_half = 0xFFFF0000;
    asm("" : "+r"(high_half));
    high_half_ = Words{} + high_half;
    for (int v = 0; v < kTileVectors; ++v) {
      const Words zero = read_lanes<Words>(header + v * kLanes, kLanes) & 15;
      zero_bytes_[v] = (Int8s)(zero * 0x01010101);
      for (int at = 0; at < kHalfNibbles; ++at) {
        biased_zeros_[at][v] = (Vec)(zero << 4 * at | unit_exponent(at));
      }
    }
  }

  static Vec scale(const std::int32_t* header, int v) {
    return (Vec)(read_lanes<Words>(header + v * kLanes, kLanes) & ~15u);
  }

  template <class X, class Use>
  [[gnu::always_inline]] void decode(const std::int32_t* line, int part, const Use& use) const {
    if constexpr (kLooksUp<X>) {
      look_up(line, use);
    } else {
      subtract<X>(line, part, use);
    }
  }

 private:
  static constexpr int kHalfNibbles = 4;

  // A float with this exponent counts in ones at this nibble of its fraction.
  static constexpr std::uint32_t unit_exponent(int nibble) { return (127 + 23 - 4 * nibble) << 23; }

  template <class Use>
  [[gnu::always_inline]] void look_up(const std::int32_t* line, const Use& use) const {
    Words bytes[2][kTileVectors];  // Each level - zero, from the low nibbles and the high.
#pragma GCC unroll 8
    for (int v = 0; v < kTileVectors; ++v) {
      const Words levels = read_lanes<Words>(line + v * kLanes, kLanes);
      bytes[0][v] = (Words)((Int8s)(levels & 0x0F0F0F0F) - zero_bytes_[v]);
      bytes[1][v] = (Words)((Int8s)(levels >> 4 & 0x0F0F0F0F) - zero_bytes_[v]);
    }
#pragma GCC unroll 8
    for (int pair = 0; pair < kLineFeatures / 2; ++pair) {
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) {
        use(pair, v, look_up_halves(bytes[pair % 2][v] >> 8 * (pair / 2), kCodeTables.levels));
      }
    }
  }

  // Once the exponent's bits are all set, one mask picks both a nibble and its unit exponent. That
  // is a float of some power of two plus the level. The zero point is biased by the same power.
  [[gnu::always_inline]] Vec centred(const std::int32_t* line, int feature, int v) const {
    const Words levels = read_lanes<Words>(line + v * kLanes, kLanes);
    const Words half = (feature < kHalfNibbles ? levels : levels >> 16) | high_half_;
    const int at = feature % kHalfNibbles;
    return (Vec)(half & (unit_exponent(at) | 15 << 4 * at)) - biased_zeros_[at][v];
  }

  template <class X, class Use>
  [[gnu::always_inline]] void subtract(const std::int32_t* line, int step, const Use& use) const {
#pragma GCC unroll 8
    for (int v = 0; v < kTileVectors; ++v) {
      if constexpr (std::is_same_v<X, float>) {
        use(step, v, (Words)centred(line, step, v));
      } else {
        use(step, v, as_pair(centred(line, 2 * step, v), centred(line, 2 * step + 1, v)));
      }
    }
  }

  Words high_half_;
  Int8s zero_bytes_[kTileVectors];
  Vec biased_zeros_[kHalfNibbles][kTileVectors];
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
  [[gnu::always_inline]] void decode(const std::int32_t* line, int part, const Use& use) const {
    if constexpr (kLooksUp<X>) {
      look_up(line, use);
    } else {
      widen<X>(line, part, use);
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
  [[gnu::always_inline]] static void widen(const std::int32_t* line, int step, const Use& use) {
    const Fp8* codes = reinterpret_cast<const Fp8*>(line);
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
          use(step, v + i, as_pair(values[0][i], values[1][i]));
        }
      }
    }
  }
};

}  // namespace
}  // namespace tectum
