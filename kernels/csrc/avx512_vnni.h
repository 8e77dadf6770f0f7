// The 8-bit dot product of AVX-512 VNNI. Included inside a build's namespace.
#pragma once

constexpr int kInt8Offset = 128;
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
}
