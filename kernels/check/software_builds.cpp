// Takes the place of csrc/supported_builds.cpp when the AVX-512 and AMX builds run on software.
#include "../csrc/ops.h"

std::vector<tectum::Build> tectum::supported_builds() {
  return {avx512_bf16_build(), amx_build(), avx512_vnni_build(), avx512_build()};
}
