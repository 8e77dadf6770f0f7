// AVX2 with FMA and F16C: Haswell, Zen and newer.
#include <immintrin.h>

#include "ops.h"

namespace tectum {
namespace {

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

constexpr int kInt8Offset = 0;
// maddubs needs one side unsigned, so the weights' signs move to x. It adds two products in 16
// bits, which cannot saturate because quantized values are never -128.
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights),
                                             _mm256_sign_epi8((__m256i)x, (__m256i)weights));
  return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}

}  // namespace
}  // namespace tectum

#include "build.h"

constinit const tectum::Build tectum::kAvx2Build = make_build("avx2");
