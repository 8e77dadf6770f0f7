// Conversions between float and FP8 (E4M3), for weights and for the KV cache.
//
// A code's seven bits of magnitude, moved to the same places in a float16, are its value divided by
// kFp8Factor. That holds for subnormals too. Processors widen float16 exactly and at full speed,
// whereas a subnormal float would be slow, or be flushed to zero.
#pragma once

#include "vector_math.h"

namespace tectum {
namespace {

constexpr float kFp8Factor = 256;
constexpr int kFp8Vectors = kFloat16Lanes / kLanes;

// Widens kFp8Vectors vectors of codes, to their values divided by kFp8Factor. NaN costs two more
// instructions, and becomes a finite value unless `KeepsNan`.
template <bool KeepsNan>
[[gnu::always_inline]] inline void widen_fp8(const Fp8* from, Vec* to) {
  constexpr std::uint16_t kTopOfExponent = 0x4000;
  // The sign is now in the highest bit, and also in the next, which is the top of the exponent.
  const Float16s bits = load_signed_bytes(from) << 7;
  if constexpr (KeepsNan) {
    // Only NaN's magnitude is all ones, so only it carries into that bit when one is added.
    widen_float16(bits ^ ((bits + 0x80) & kTopOfExponent), to);
  } else {
    widen_float16(bits & std::uint16_t(~kTopOfExponent), to);
  }
}

// Rounds to nearest, ties to even. Whatever is beyond 448 becomes 448, and NaN stays NaN.
inline void store(Fp8* to, Vec value, Index count = kLanes) {
  using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));
  const Vec absolute = (Vec)((Words)value & 0x7FFFFFFFu);
  const Vec magnitude = absolute < 448.0f ? absolute : splat(448.0f);
  const Words bits = (Words)magnitude;
  const Words normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3);
  // The last place of 2^14 is the step between subnormal codes, so the addition does the rounding.
  const Words subnormal = (Words)(magnitude + 0x1p14f) & 15;
  const Words finite = magnitude < 0x1p-6f ? subnormal : normal;
  const Words codes = (value == value ? finite : Words{} + 0x7F) | ((Words)value >> 24 & 0x80);
  write_lanes(to, __builtin_convertvector(codes, Bytes), count);
}

}  // namespace
}  // namespace tectum
