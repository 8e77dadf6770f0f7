// AVX-512 with no dot products: Skylake servers.
#include "ops.h"
#include "x86_intrinsics.h"

namespace tectum {
namespace {

#include "avx512.h"
#include "emulated_dot_bfloat16.h"
#include "emulated_rounding.h"
#include "no_table_lookup.h"

constexpr int kInt8Offset = 0;
// maddubs needs one side unsigned, so the weights' signs move to x. It adds two products in 16
// bits, which cannot saturate because quantized values are never -128.
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  const __m512i levels = (__m512i)weights;
  const __m512i signed_x = _mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask(levels),
                                                _mm512_setzero_si512(), (__m512i)x);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(levels), signed_x);
  return sum + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}

}  // namespace
}  // namespace tectum

#include "build.h"

tectum::Build tectum::avx512_build() { return make_build("avx512"); }
