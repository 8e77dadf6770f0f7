// AVX-512 with the BF16 and VNNI dot products, and VBMI's lookups: Zen 4, Sapphire Rapids and
// newer.
#include "ops.h"
#include "x86_intrinsics.h"

namespace tectum {
namespace {

#include "avx512.h"

inline Halves to_bfloat16(Vec value) { return (Halves)_mm512_cvtneps_pbh(value); }
constexpr bool kEmulatesBFloat16Dot = false;
inline Vec dot_bfloat16(Vec sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
constexpr int kInt8Offset = 128;
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
}

constexpr bool kHasTableLookup = true;
// Each half of a lane picks from 32 entries, by its low five bits.
inline Words look_up_halves(Words indices, const std::uint16_t* table) {
  return (Words)_mm512_permutexvar_epi16((__m512i)indices, _mm512_loadu_si512(table));
}
// Each byte picks from 128 entries, by its low seven bits.
inline Words look_up_bytes(Words indices, const std::uint8_t* table) {
  return (Words)_mm512_permutex2var_epi8(_mm512_loadu_si512(table), (__m512i)indices,
                                         _mm512_loadu_si512(table + 64));
}
// Joins bytes into halves. Of each 16 bytes, it takes the first eight (part 0) or the last.
inline Words join_bytes(Words low, Words high, int part) {
  return (Words)(part ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high)
                      : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
}

}  // namespace
}  // namespace tectum

#include "build.h"

constinit const tectum::Build tectum::kAvx512Bf16Build = make_build("avx512_bf16");
