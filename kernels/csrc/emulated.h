// What AVX-512 has instructions for, by shifts and masks. Included inside a build's namespace.
#pragma once

// Rounds to nearest, ties to even.
inline Halves to_bfloat16(Vec value) {
  const Words bits = (Words)value;
  const Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(value == value ? rounded : Words{} + 0x7FC0, Halves);
}

inline Words to_bfloat16_pairs(Vec low, Vec high) {
  return __builtin_convertvector(to_bfloat16(low), Words) |
         __builtin_convertvector(to_bfloat16(high), Words) << 16;
}

inline Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

// 2^x, from a function that gives it on [0, 1].
template <class OnFraction>
inline Vec extend_exp2(Vec x, const OnFraction& exp2_of) {
  x = maximum(Vec{} - 127.0f, x);
  // Truncation is the floor here, and an exponent field of zero makes the power exactly zero.
  const Ints exponent = __builtin_convertvector(x + 127.0f, Ints);
  return exp2_of(x - __builtin_convertvector(exponent - 127, Vec)) * (Vec)(exponent << 23);
}
