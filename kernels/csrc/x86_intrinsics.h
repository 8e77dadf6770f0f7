#pragma once

#if defined(TECTUM_SOFTWARE_AVX512)  // Only in tests, so that any processor runs these builds.
#include "../check/software_amx.h"
#include "../check/software_avx512.h"
#else
#if !defined(__clang__) && __GNUC__ == 12  // It warns about its own AVX-512 intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#endif
