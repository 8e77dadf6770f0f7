// AVX2 with FMA and F16C: Haswell, Zen and newer.
#include <immintrin.h>

#include "ops.h"

namespace tectum {
namespace {

#include "avx2.h"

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

tectum::Build tectum::avx2_build() { return make_build("avx2"); }
