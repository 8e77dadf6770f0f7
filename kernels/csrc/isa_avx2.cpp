// AVX2 with FMA: Haswell, Zen and newer.
#include <immintrin.h>

#include "ops.h"

namespace tectum {
namespace {

constexpr int kLanes = 8, kTileRows = 4, kTileVectors = 2;
#include "vector_types.h"

inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
#include "emulated.h"

}  // namespace
}  // namespace tectum

#include "build.h"

constinit const tectum::Build tectum::kAvx2Build = make_build("avx2");
