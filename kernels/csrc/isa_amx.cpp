// AMX, for linear layers in bfloat16 and int8: Sapphire Rapids and newer Xeons.
#include "ops.h"
#include "x86_intrinsics.h"

namespace tectum {
namespace {

#include "avx512_bf16.h"

}  // namespace
}  // namespace tectum

#include "grouped_linear.h"
#include "panel_amx.h"

tectum::Build tectum::amx_build() {
  Build build = avx512_bf16_build();
  build.name = "amx";
  build.float32.int8 = make_products<AmxInt8Product, float>();
  build.bfloat16.int8 = make_products<AmxInt8Product, BFloat16>();
  build.bfloat16.plain = make_products<AmxBFloat16Product, BFloat16>();
  return build;
}
