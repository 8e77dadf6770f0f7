// AMX, for linear layers in bfloat16 and int8: Sapphire Rapids and newer Xeons.
#include "ops.h"
#include "x86_intrinsics.h"

namespace tectum {
namespace {

#include "avx512_bf16.h"

}  // namespace
}  // namespace tectum

#include "build_int8.h"
#include "panel_amx.h"

tectum::Build tectum::amx_build() {
  Build build = with_int8_product<AmxInt8Product>(avx512_bf16_build(), "amx");
  build.bfloat16.plain = make_products<AmxBFloat16Product, BFloat16>();
  return build;
}
