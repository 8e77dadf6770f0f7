#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

#include "ops.h"

#if defined(__x86_64__)
// Older versions of Clang do not know this feature by name.
static bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

std::vector<tectum::Build> tectum::supported_builds() {
  std::vector<Build> builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") &&
        __builtin_cpu_supports("avx512vbmi")) {
      builds.push_back(kAvx512Bf16Build);
    }
    builds.push_back(kAvx512Build);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    builds.push_back(kAvx2Build);
  }
#elif defined(__aarch64__)
#if defined(HWCAP2_BF16)
  if ((getauxval(AT_HWCAP2) & HWCAP2_BF16) && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) {
    builds.push_back(kNeonBf16Build);
  }
#endif
  builds.push_back(kNeonBuild);
#endif
  builds.push_back(kPortableBuild);
  return builds;
}
