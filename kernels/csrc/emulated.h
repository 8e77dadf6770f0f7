// Operations that AVX-512 has instructions for, written with shifts and masks for the other builds.
// Included inside a build's namespace.
#pragma once

#include "emulated_rounding.h"
#include "no_table_lookup.h"

inline Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

// 2^x, from a function that gives it on [0, 1].
template <class OnFraction>
inline Vec range_reduced_exp2(Vec x, const OnFraction& exp2_of) {
  x = maximum(Vec{} - 127.0f, x);
  // Truncation is the floor here, and an exponent field of zero makes the power exactly zero.
  const Ints exponent = __builtin_convertvector(x + 127.0f, Ints);
  return exp2_of(x - __builtin_convertvector(exponent - 127, Vec)) * (Vec)(exponent << 23);
}
