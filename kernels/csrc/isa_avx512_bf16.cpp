// AVX-512 with the BF16 and VNNI dot products: Zen 4, Sapphire Rapids and newer.
#include "ops.h"
#include "x86_intrinsics.h"

namespace tectum {
namespace {

#include "avx512.h"

inline Halves to_bfloat16(Vec value) { return (Halves)_mm512_cvtneps_pbh(value); }
inline Words to_bfloat16_pairs(Vec low, Vec high) {
  const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i interleave = (__m512i)(lanes | (lanes + 16) << 16);
  return (Words)_mm512_permutexvar_epi16(interleave, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}
constexpr bool kEmulatesBFloat16Dot = false;
inline Vec dot_bfloat16(Vec sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
constexpr int kInt8Offset = 128;
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
}

}  // namespace
}  // namespace tectum

#include "build.h"

constinit const tectum::Build tectum::kAvx512Bf16Build = make_build("avx512_bf16");
