// AVX-512 with VNNI, but without BF16 or VBMI: Cascade Lake, Cooper Lake and Ice Lake servers.
#include "ops.h"
#include "x86_intrinsics.h"

namespace tectum {
namespace {

#include "avx512.h"
#include "avx512_vnni.h"
#include "emulated_dot_bfloat16.h"
#include "emulated_rounding.h"

}  // namespace
}  // namespace tectum

#include "build_int8.h"

tectum::Build tectum::avx512_vnni_build() {
  return with_int8_dot_product(avx512_build(), "avx512_vnni");
}
