// Vectors of kLanes lanes. Included inside a build's namespace, once it has set kLanes.
#pragma once

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Int8s = std::int8_t __attribute__((vector_size(4 * kLanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

// The bits of as many float16 values as are widened at once: two vectors, or one group of keys.
constexpr int kFloat16Lanes = 2 * kLanes < kKeyGroup ? 2 * kLanes : kKeyGroup;
using Float16s = std::uint16_t __attribute__((vector_size(2 * kFloat16Lanes)));

// The first (half 0) or the second of the two bfloat16 values in each lane.
inline Vec widen_half(Words pairs, int half) {
  return (Vec)(half ? pairs & 0xFFFF0000u : pairs << 16);
}
