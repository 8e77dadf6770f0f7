// The AVX-512 intrinsics that the kernels use, one lane at a time in plain C++. With these in place
// of <immintrin.h>, any processor can run the source of the AVX-512 builds, slowly. That tests
// their tile shapes, layouts and arithmetic, but not the code that a compiler makes for real
// AVX-512.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

using __m512 = float __attribute__((vector_size(64)));
using __m512i = long long __attribute__((vector_size(64)));
using __m256i = long long __attribute__((vector_size(32)));
using __m128i = long long __attribute__((vector_size(16)));
using __m512bh = std::uint16_t __attribute__((vector_size(64)));
using __m256bh = std::uint16_t __attribute__((vector_size(32)));

constexpr int _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8;

namespace software_avx512 {

using Int8s = std::int8_t __attribute__((vector_size(64)));
using Uint8s = std::uint8_t __attribute__((vector_size(64)));
using Int16s = std::int16_t __attribute__((vector_size(64)));
using Int32s = std::int32_t __attribute__((vector_size(64)));

inline float widen(std::uint16_t value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }

// Rounds to nearest, ties to even. The instruction also takes a subnormal input as zero.
inline std::uint16_t narrow(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (std::isnan(value)) return (bits >> 16) | 0x40;
  if (std::fpclassify(value) == FP_SUBNORMAL) return (bits >> 16) & 0x8000;
  return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

inline __m512 _mm512_max_ps(__m512 a, __m512 b) {
  for (int i = 0; i < 16; ++i) a[i] = a[i] > b[i] ? a[i] : b[i];
  return a;
}

// x minus x rounded to a whole number, which is the floor or else the nearest one.
inline __m512 _mm512_reduce_ps(__m512 x, int rounding) {
  const bool down = (rounding & 3) == _MM_FROUND_TO_NEG_INF;
  for (int i = 0; i < 16; ++i) {
    const float whole = down ? std::floor(x[i]) : std::nearbyint(x[i]);
    x[i] = std::isinf(x[i]) ? 0 : x[i] - whole;
  }
  return x;
}

// a * 2^floor(b)
inline __m512 _mm512_scalef_ps(__m512 a, __m512 b) {
  for (int i = 0; i < 16; ++i) a[i] *= std::exp2(std::floor(b[i]));
  return a;
}

// The instruction faults on an address that is not aligned.
inline void _mm512_stream_ps(float* to, __m512 a) {
  if (reinterpret_cast<std::uintptr_t>(to) % 64) std::abort();
  for (int i = 0; i < 16; ++i) to[i] = a[i];
}

inline void _mm_sfence() {}

inline __m128i _mm_loadu_si128(const __m128i* from) {
  __m128i out;
  std::memcpy(&out, from, sizeof out);
  return out;
}

inline __m256i _mm256_cvtepi8_epi16(__m128i a) {
  using Bytes = std::int8_t __attribute__((vector_size(16)));
  return (__m256i) __builtin_convertvector((Bytes)a, __m256bh);
}

inline __m512 _mm512_cvtph_ps(__m256i a) {
  __m512 out = {};
  for (int i = 0; i < 16; ++i) {
    const int bits = ((__m256bh)a)[i], exponent = bits >> 10 & 31, fraction = bits & 1023;
    out[i] = exponent ? std::ldexp(1024 + fraction, exponent - 25) : std::ldexp(fraction, -24);
    if (exponent == 31) out[i] = fraction ? NAN : INFINITY;
    if (bits >> 15) out[i] = -out[i];
  }
  return out;
}

inline __m512i _mm512_setzero_si512() { return __m512i{}; }

inline __m512i _mm512_set1_epi16(short value) { return (__m512i)(Int16s{} + value); }

inline std::uint64_t _mm512_movepi8_mask(__m512i a) {
  std::uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) {
    if (((Int8s)a)[i] < 0) mask |= std::uint64_t{1} << i;
  }
  return mask;
}

inline __m512i _mm512_mask_sub_epi8(__m512i unmasked, std::uint64_t mask, __m512i a, __m512i b) {
  Int8s out = (Int8s)unmasked;
  for (int i = 0; i < 64; ++i) {
    if ((mask >> i) & 1) out[i] = ((Int8s)a)[i] - ((Int8s)b)[i];
  }
  return (__m512i)out;
}

inline __m512i _mm512_abs_epi8(__m512i a) {
  Int8s out = (Int8s)a;
  for (int i = 0; i < 64; ++i) out[i] = std::abs(out[i]);
  return (__m512i)out;
}

// Unsigned bytes times signed bytes, added in twos with saturation.
inline __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  const Uint8s x = (Uint8s)a;
  const Int8s y = (Int8s)b;
  Int16s out = {};
  for (int i = 0; i < 32; ++i) {
    out[i] = std::clamp(x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1], -32768, 32767);
  }
  return (__m512i)out;
}

inline __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  const Int16s x = (Int16s)a, y = (Int16s)b;
  Int32s out = {};
  for (int i = 0; i < 16; ++i) out[i] = x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1];
  return (__m512i)out;
}

// Unsigned bytes times signed bytes, added to `sum` in fours.
inline __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  Int32s out = (Int32s)sum;
  for (int i = 0; i < 64; ++i) out[i / 4] += ((Uint8s)a)[i] * ((Int8s)b)[i];
  return (__m512i)out;
}

// The instruction adds the second product of each pair first.
inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 0; i < 16; ++i) {
    sum[i] = std::fma(widen(a[2 * i + 1]), widen(b[2 * i + 1]), sum[i]);
    sum[i] = std::fma(widen(a[2 * i]), widen(b[2 * i]), sum[i]);
  }
  return sum;
}

inline __m256bh _mm512_cvtneps_pbh(__m512 a) {
  __m256bh out = {};
  for (int i = 0; i < 16; ++i) out[i] = narrow(a[i]);
  return out;
}

inline __m512i _mm512_permutexvar_epi16(__m512i indices, __m512i a) {
  Int16s out = {};
  for (int i = 0; i < 32; ++i) out[i] = ((Int16s)a)[((Int16s)indices)[i] & 31];
  return (__m512i)out;
}

inline __m512i _mm512_loadu_si512(const void* from) {
  __m512i out;
  std::memcpy(&out, from, sizeof out);
  return out;
}

// Bit 6 of an index chooses between the two tables.
inline __m512i _mm512_permutex2var_epi8(__m512i a, __m512i indices, __m512i b) {
  Uint8s out = (Uint8s)indices;
  for (int i = 0; i < 64; ++i) out[i] = ((Uint8s)(out[i] & 64 ? b : a))[out[i] & 63];
  return (__m512i)out;
}

// Within each 16 bytes, alternates eight bytes of a and of b, from `first` on.
inline __m512i unpack(__m512i a, __m512i b, int first) {
  Uint8s out = {};
  for (int i = 0; i < 64; ++i) out[i] = ((Uint8s)(i % 2 ? b : a))[i / 16 * 16 + first + i % 16 / 2];
  return (__m512i)out;
}

inline __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) { return unpack(a, b, 0); }
inline __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) { return unpack(a, b, 8); }

}  // namespace software_avx512

using namespace software_avx512;
