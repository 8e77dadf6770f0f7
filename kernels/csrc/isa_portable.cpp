// Any little-endian processor: the compiler maps 128-bit vectors to SSE2, NEON or scalars.
#include "ops.h"

namespace tectum {
namespace {

constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 2;
#include "vector_types.h"

inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
#include "emulated.h"
#include "emulated_dot_bfloat16.h"
#include "emulated_streaming.h"

inline Float16s load_signed_bytes(const void* from) {
  std::int8_t bytes __attribute__((vector_size(kFloat16Lanes)));
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Float16s);
}
inline void widen_float16(Float16s bits, Vec* to) {
  for (int v = 0; v < 2; ++v) {
    const Halves part = {bits[4 * v], bits[4 * v + 1], bits[4 * v + 2], bits[4 * v + 3]};
    const Words wide = __builtin_convertvector(part, Words);
    const Ints magnitude = (Ints)wide & 0x7FFF;
    const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
    const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
    const Ints not_finite = (magnitude >= 0x7C00) & 0x7F800000;
    to[v] = (Vec)((Words)(magnitude < 0x400 ? subnormal : normal | not_finite) | wide >> 15 << 31);
  }
}

constexpr int kInt8Offset = 0;
// Each lane of x and of the weights holds four 8-bit values.
inline Ints dot_int8(Ints sum, Words x, Words weights) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += ((Ints)(x << shift) >> 24) * ((Ints)(weights << shift) >> 24);
  return sum;
}

}  // namespace
}  // namespace tectum

#include "build.h"

tectum::Build tectum::portable_build() { return make_build("portable"); }
