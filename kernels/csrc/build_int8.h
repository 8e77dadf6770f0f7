// For an instruction set that adds only an 8-bit dot product to another. Compiling just the kernels
// that use it takes a fraction of the time that a whole build does.
#pragma once

#include "attention_int8.h"
#include "grouped_linear.h"
#include "panel_int8.h"

namespace tectum {
namespace {

// `base` must have the panel width of the including file.
inline Build with_int8_dot_product(Build base, const char* name) {
  base.name = name;
  base.int8_offset = kInt8Offset;
  base.float32.int8 = make_products<Int8Product, float>();
  base.bfloat16.int8 = make_products<Int8Product, BFloat16>();
  base.float32.int8_attention = attention<float, float, Int8Scores<float>>;
  base.bfloat16.int8_attention = attention<BFloat16, BFloat16, Int8Scores<BFloat16>>;
  return base;
}

}  // namespace
}  // namespace tectum
