// What every AVX-512 processor has. Included inside a build's namespace.
#pragma once

constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4;
#include "vector_types.h"

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }

// A non-temporal store, to an aligned address. Other threads see it after `finish_streaming`.
inline void store_streaming(float* to, Vec value) { _mm512_stream_ps(to, value); }
inline void finish_streaming() { _mm_sfence(); }

inline Float16s load_signed_bytes(const void* from) {
  return (Float16s)_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
inline void widen_float16(Float16s bits, Vec* to) { to[0] = _mm512_cvtph_ps((__m256i)bits); }

template <class OnFraction>
inline Vec range_reduced_exp2(Vec x, const OnFraction& exp2_of) {
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(exp2_of(fraction), x);
}
