// The bfloat16 dot product, by widening. Included inside a build's namespace.
#pragma once

constexpr bool kEmulatesBFloat16Dot = true;

// Each lane of a and b holds two bfloat16 values.
inline Vec dot_bfloat16(Vec sum, Words a, Words b) {
  sum = multiply_add(widen_half(a, 0), widen_half(b, 0), sum);
  return multiply_add(widen_half(a, 1), widen_half(b, 1), sum);
}
