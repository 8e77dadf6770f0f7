// AVX-512 with the BF16 and VNNI dot products: Zen 4, Sapphire Rapids and newer.
#if !defined(__clang__) && __GNUC__ == 12  // It warns about its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "ops.h"

namespace tectum {
namespace {

constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4;
#include "vector_types.h"

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Halves to_bfloat16(Vec value) { return (Halves)_mm512_cvtneps_pbh(value); }
inline Words to_bfloat16_pairs(Vec low, Vec high) {
  const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i interleave = (__m512i)(lanes | (lanes + 16) << 16);
  return (Words)_mm512_permutexvar_epi16(interleave, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}
inline Vec dot_pairs(Vec sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
constexpr int kInt8Offset = 128;
inline Ints dot_quads(Ints sum, Words x, Words weights) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
}
inline Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }

template <class OnFraction>
inline Vec extend_exp2(Vec x, const OnFraction& exp2_of) {
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(exp2_of(fraction), x);
}

}  // namespace
}  // namespace tectum

#include "build.h"

constinit const tectum::Build tectum::kAvx512Bf16Build = make_build("avx512_bf16");
