// Rounding to bfloat16, by shifts and masks. Included inside a build's namespace.
#pragma once

// Rounds to nearest, ties to even.
inline Halves to_bfloat16(Vec value) {
  const Words bits = (Words)value;
  const Words rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(value == value ? rounded : Words{} + 0x7FC0, Halves);
}
