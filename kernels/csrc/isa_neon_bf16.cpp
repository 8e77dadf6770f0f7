// NEON with the BF16 and 8-bit dot products: Graviton 3, Grace and newer.
#include <arm_neon.h>

#include "ops.h"

namespace tectum {
namespace {

constexpr int kLanes = 4, kTileRows = 6, kTileVectors = 4;
#include "neon.h"
// What NEON lacks.
#include "emulated.h"
#include "emulated_streaming.h"

constexpr bool kEmulatesBFloat16Dot = false;
inline Vec dot_bfloat16(Vec sum, Words a, Words b) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}
constexpr int kInt8Offset = 0;
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  return vdotq_s32(sum, (int8x16_t)x, (int8x16_t)weights);
}

}  // namespace
}  // namespace tectum

#include "build.h"

constinit const tectum::Build tectum::kNeonBf16Build = make_build("neon_bf16");
