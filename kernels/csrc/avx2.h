// What every AVX2 processor has. Included inside a build's namespace.
#pragma once

constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;
#include "vector_types.h"

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
// A non-temporal store, to an aligned address. Other threads see it after `finish_streaming`.
inline void store_streaming(float* to, Vec value) { _mm256_stream_ps(to, value); }
inline void finish_streaming() { _mm_sfence(); }
#include "emulated.h"
#include "emulated_dot_bfloat16.h"

inline Float16s load_signed_bytes(const void* from) {
  return (Float16s)_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
// The upper half goes through memory, because extracting it would occupy the port that converts.
inline void widen_float16(Float16s bits, Vec* to) {
  alignas(32) __m128i halves[2];
  _mm256_store_si256(reinterpret_cast<__m256i*>(halves), (__m256i)bits);
  asm("" : "+m"(halves));
  to[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)bits));
  to[1] = _mm256_cvtph_ps(halves[1]);
}
