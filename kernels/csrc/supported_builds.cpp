#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "ops.h"

#if defined(__x86_64__)
namespace {

// For the features that older compilers do not know by name.
struct CpuId {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  CpuId(unsigned leaf, unsigned subleaf) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_f16c() { return CpuId(1, 0).ecx & bit_F16C; }
bool has_avx_vnni() { return CpuId(7, 1).eax & bit_AVXVNNI; }

// Linux gives the tile registers only to a process that has asked for them.
bool may_use_amx() {
#if defined(__linux__)
  constexpr unsigned kBFloat16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return (CpuId(7, 0).edx & kBFloat16TilesAndInt8) == kBFloat16TilesAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace
#endif

std::vector<tectum::Build> tectum::supported_builds() {
  std::vector<Build> builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    const bool has_vnni = __builtin_cpu_supports("avx512vnni");
    if (has_vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
      builds.push_back(avx512_bf16_build());
      // This one has never run on real tile registers, so it is second, and has to be asked for.
      if (may_use_amx()) builds.push_back(amx_build());
    }
    if (has_vnni) builds.push_back(avx512_vnni_build());
    builds.push_back(avx512_build());
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    if (has_avx_vnni()) builds.push_back(avx2_vnni_build());
    builds.push_back(avx2_build());
  }
#elif defined(__aarch64__)
#if defined(HWCAP_ASIMDDP)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
#if defined(HWCAP2_BF16)
    if (getauxval(AT_HWCAP2) & HWCAP2_BF16) builds.push_back(neon_bf16_build());
#endif
    builds.push_back(neon_dotprod_build());
  }
#endif
  builds.push_back(neon_build());
#endif
  builds.push_back(portable_build());
  return builds;
}
