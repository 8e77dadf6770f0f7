// NEON with the 8-bit dot product: Graviton 2, Ampere Altra and Raspberry Pi 5.
#include <arm_neon.h>

#include "ops.h"

namespace tectum {
namespace {

constexpr int kLanes = 4, kTileRows = 6, kTileVectors = 4;
#include "neon.h"
#include "neon_dotprod.h"
// What NEON lacks.
#include "emulated.h"
#include "emulated_dot_bfloat16.h"

}  // namespace
}  // namespace tectum

#include "build_int8.h"

tectum::Build tectum::neon_dotprod_build() {
  return with_int8_dot_product(neon_build(), "neon_dotprod");
}
