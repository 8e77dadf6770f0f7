// What every AVX-512 processor has. Included inside a build's namespace.
#pragma once

constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4;
#include "vector_types.h"

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }

// A non-temporal store, to an aligned address. Other threads see it after `finish_streaming`.
inline void store_streaming(float* to, Vec value) { _mm512_stream_ps(to, value); }
inline void finish_streaming() { _mm_sfence(); }

template <class OnFraction>
inline Vec range_reduced_exp2(Vec x, const OnFraction& exp2_of) {
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(exp2_of(fraction), x);
}
