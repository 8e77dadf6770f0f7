// The bfloat16 dot product, by widening. Included inside a build's namespace.
#pragma once

constexpr bool kWidensPairs = true;

// Each lane of a and b holds two bfloat16 values.
inline Vec dot_pairs(Vec sum, Words a, Words b) {
  sum = multiply_add((Vec)(a << 16), (Vec)(b << 16), sum);
  return multiply_add((Vec)(a & 0xFFFF0000u), (Vec)(b & 0xFFFF0000u), sum);
}
