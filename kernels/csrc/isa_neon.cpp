// NEON, which every 64-bit Arm processor has.
#include <arm_neon.h>

#include "ops.h"

namespace tectum {
namespace {

constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 4;
#include "neon.h"
// What NEON lacks.
#include "emulated.h"
#include "emulated_dot_bfloat16.h"
#include "emulated_streaming.h"

constexpr int kInt8Offset = 0;
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  const int8x16_t a = (int8x16_t)x, b = (int8x16_t)weights;
  // Quantized values are never -128, so a sum of two products fits in 16 bits.
  return vpadalq_s16(sum,
                     vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

}  // namespace
}  // namespace tectum

#include "build.h"

tectum::Build tectum::neon_build() { return make_build("neon"); }
