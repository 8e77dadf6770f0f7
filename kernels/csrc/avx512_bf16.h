// AVX-512 with the BF16 and VNNI dot products, and VBMI's lookups. Included inside a build's
// namespace.
#pragma once

#include "avx512.h"
#include "avx512_vnni.h"

inline Halves to_bfloat16(Vec value) { return (Halves)_mm512_cvtneps_pbh(value); }
constexpr bool kEmulatesBFloat16Dot = false;
inline Vec dot_bfloat16(Vec sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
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
