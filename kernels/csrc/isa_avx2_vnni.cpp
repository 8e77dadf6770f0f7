// AVX2 with VNNI's 8-bit dot product: Alder Lake and newer laptops, and Sierra Forest servers.
#include <immintrin.h>

#include "ops.h"

namespace tectum {
namespace {

#include "avx2.h"

constexpr int kInt8Offset = 128;
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)x);
}

}  // namespace
}  // namespace tectum

#include "build_int8.h"

tectum::Build tectum::avx2_vnni_build() { return with_int8_dot_product(avx2_build(), "avx2_vnni"); }
