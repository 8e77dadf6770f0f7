// For an instruction set that adds only an 8-bit dot product to another. Compiling just the kernels
// that use it takes a tenth of the time that a whole build does.
#pragma once

#include "grouped_linear.h"
#include "panel_int8.h"

namespace tectum {
namespace {

// `base` must have the panel width of the including file.
template <class Product = Int8Product>
Build with_int8_product(Build base, const char* name) {
  base.name = name;
  base.int8_offset = kInt8Offset;
  base.float32.int8 = make_products<Product, float>();
  base.bfloat16.int8 = make_products<Product, BFloat16>();
  return base;
}

}  // namespace
}  // namespace tectum
