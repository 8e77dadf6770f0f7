// AVX-512 with the BF16 and VNNI dot products, and VBMI's lookups: Zen 4, Sapphire Rapids and
// newer.
#include "ops.h"
#include "x86_intrinsics.h"

namespace tectum {
namespace {

#include "avx512_bf16.h"

}  // namespace
}  // namespace tectum

#include "build.h"

tectum::Build tectum::avx512_bf16_build() { return make_build("avx512_bf16"); }
