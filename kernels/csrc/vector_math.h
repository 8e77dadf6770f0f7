// Loads, stores, reductions and exponentials, over the primitives of the including build.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "ops.h"

// Everything has internal linkage. Otherwise the linker could give one build another's copy of a
// function, with instructions that the processor lacks.
namespace tectum {
namespace {

constexpr float kLog2E = 1.44269504088896341f;

// std::min and std::max have external linkage, so the builds would share one copy of them.
inline Index min(Index a, Index b) { return a < b ? a : b; }
inline Index max(Index a, Index b) { return a > b ? a : b; }

// Subtracting zero broadcasts the value and, unlike adding it, keeps the sign of -0.
inline Vec splat(float value) { return value - Vec{}; }

inline Ints lane_numbers() {
  Ints numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Whole vectors and tails take separate paths, so that a whole one never goes through the stack.
template <class Vector, class T>
inline Vector read_lanes(const T* from, Index count) {
  if (count >= kLanes) [[likely]] {
    Vector whole;
    std::memcpy(&whole, from, sizeof whole);
    return whole;
  }
  Vector tail = {};
  std::memcpy(&tail, from, count * sizeof(T));
  return tail;
}

template <class Vector, class T>
inline void write_lanes(T* to, Vector value, Index count) {
  if (count >= kLanes) [[likely]] {
    std::memcpy(to, &value, sizeof value);
  } else {
    const Vector tail = value;
    std::memcpy(to, &tail, count * sizeof(T));
  }
}

// Lanes from `count` on are zero.
inline Vec load(const float* from, Index count = kLanes) { return read_lanes<Vec>(from, count); }

inline Vec load(const BFloat16* from, Index count = kLanes) {
  return (Vec)(__builtin_convertvector(read_lanes<Halves>(from, count), Words) << 16);
}

inline void store(float* to, Vec value, Index count = kLanes) { write_lanes(to, value, count); }

inline void store(BFloat16* to, Vec value, Index count = kLanes) {
  write_lanes(to, to_bfloat16(value), count);
}

template <int Distance, int... Lane>
inline Vec swap_lanes(Vec value, std::integer_sequence<int, Lane...>) {
  return Vec{value[Lane ^ Distance]...};
}

// Folds the upper half of the lanes onto the lower until one is left.
template <int Width = kLanes, class Combine>
inline float reduce(Vec value, const Combine& combine) {
  if constexpr (Width == 1) {
    return value[0];
  } else {
    const Vec swapped = swap_lanes<Width / 2>(value, std::make_integer_sequence<int, kLanes>{});
    return reduce<Width / 2>(combine(value, swapped), combine);
  }
}

inline float reduce_sum(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return a + b; });
}

inline float reduce_max(Vec value) {
  return reduce(value, [](Vec a, Vec b) { return maximum(a, b); });
}

template <int Terms>
inline Vec polynomial(Vec x, const float (&coefficients)[Terms]) {
  Vec value = splat(coefficients[Terms - 1]);
  for (int n = Terms - 2; n >= 0; --n) value = multiply_add(value, x, splat(coefficients[n]));
  return value;
}

// 2^x for x < 128, as precise as T needs. Exactly 1 at 0 and exactly 0 at minus infinity, which is
// what makes masked keys leave a row's bits alone.
template <class T>
inline Vec exp2(Vec x) {
  // Minimax fits of 2^f on [0, 1), with relative errors under 3e-9 and 9e-5.
  static constexpr float kFine[] = {1.0f,           0.693147044f,   0.240229306f,   0.0554852806f,
                                    0.00967545159f, 0.00124678462f, 0.000216129159f};
  static constexpr float kCoarse[] = {1.0f, 0.695116788f, 0.227644985f, 0.0770670464f};
  return range_reduced_exp2(x, [](Vec fraction) {
    return std::is_same_v<T, float> ? polynomial(fraction, kFine) : polynomial(fraction, kCoarse);
  });
}

// x * sigmoid(gate)
template <class T>
inline Vec times_sigmoid(Vec x, Vec gate) {
  return x / (1.0f + exp2<T>(-maximum(splat(-126.0f), gate * kLog2E)));
}

// x times the normal distribution function, by Abramowitz and Stegun's 7.1.26 (error under 2e-7).
inline Vec gelu(Vec x) {
  static constexpr float kTail[] = {0.0f,         0.254829592f,  -0.284496736f,
                                    1.421413741f, -1.453152027f, 1.061405429f};
  const Vec t = 1.0f / multiply_add(maximum(x, -x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  const Vec tail = 0.5f * polynomial(t, kTail) * exp2<float>(x * x * (-0.5f * kLog2E));
  return x * (x > 0.0f ? 1.0f - tail : tail);
}

// 0.5 x (1 + tanh(u)) is x sigmoid(2u).
template <class T>
inline Vec gelu_tanh(Vec x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  return times_sigmoid<T>(x, x * multiply_add(x * x, splat(kCubic), splat(kLinear)));
}

}  // namespace
}  // namespace tectum
