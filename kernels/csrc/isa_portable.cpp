// Any little-endian processor: the compiler maps 128-bit vectors to SSE2, NEON or scalars.
#include "ops.h"

namespace tectum {
namespace {

constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 2;
#include "vector_types.h"

inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
#include "emulated.h"
#include "emulated_dot_bfloat16.h"
#include "emulated_streaming.h"

constexpr int kInt8Offset = 0;
// Each lane of x and of the weights holds four 8-bit values.
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += ((Ints)(x << shift) >> 24) * ((Ints)(weights << shift) >> 24);
  return sum;
}

}  // namespace
}  // namespace tectum

#include "build.h"

constinit const tectum::Build tectum::kPortableBuild = make_build("portable");
