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
#include "neon_dotprod.h"

}  // namespace
}  // namespace tectum

#include "build.h"

tectum::Build tectum::neon_bf16_build() { return make_build("neon_bf16"); }
