// The 8-bit dot product of Armv8.2. Included inside a build's namespace.
#pragma once

constexpr int kInt8Offset = 0;
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  return vdotq_s32(sum, (int8x16_t)x, (int8x16_t)weights);
}
