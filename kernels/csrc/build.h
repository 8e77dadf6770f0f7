// Instantiates every kernel for the instruction set of the including file.
#pragma once

#include "attention_int8.h"
#include "cache_write.h"
#include "causal_conv.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "grouped_linear.h"
#include "panel_int8.h"
#include "panel_plain.h"
#include "panel_weight_only.h"
#include "routing.h"
#include "rowwise.h"

namespace tectum {
namespace {

template <class T>
constexpr Kernels<T> make_kernels() {
  return {make_products<PlainProduct<T>, T>(),
          make_products<Int8Product, T>(),
          make_products<WeightOnlyProduct<Int4Codes, T>, T>(),
          make_products<WeightOnlyProduct<Fp8Codes, T>, T>(),
          norm<T>,
          norm_heads<T>,
          rotary<T>,
          write_cache<T, T>,
          attention<T, T>,
          attention<T, T, Int8Scores<T>>,
          sigmoid_gate<T>,
          causal_conv<T>,
          delta_rule<T>,
          write_cache<T, Fp8>,
          attention<T, Fp8>,
          copy<T, T>,
          copy<float, T>,
          multiply<T>};
}

constexpr Build make_build(const char* name) {
  return {name,
          kPanelWidth,
          kInt8Offset,
          kHasTableLookup,
          make_kernels<float>(),
          make_kernels<BFloat16>(),
          route,
          sum_experts,
          scale_routing,
          add_norm,
          clear};
}

}  // namespace
}  // namespace tectum
