// What every NEON processor has. Included inside a build's namespace, once it has set kLanes.
#pragma once

#include "vector_types.h"

inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

inline Float16s load_signed_bytes(const void* from) {
  return (Float16s)vmovl_s8(vld1_s8(static_cast<const std::int8_t*>(from)));
}
inline void widen_float16(Float16s bits, Vec* to) {
  to[0] = vcvt_f32_f16(vget_low_f16((float16x8_t)bits));
  to[1] = vcvt_high_f32_f16((float16x8_t)bits);
}
