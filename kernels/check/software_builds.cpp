// Takes the place of csrc/supported_builds.cpp when the AVX-512 builds run on software_avx512.h.
#include "../csrc/ops.h"

std::vector<tectum::Build> tectum::supported_builds() { return {kAvx512Bf16Build, kAvx512Build}; }
