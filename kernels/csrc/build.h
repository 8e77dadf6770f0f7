// Instantiates every kernel for the instruction set of the including file.
#pragma once

#include "attention.h"
#include "cache_write.h"
#include "causal_conv.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "grouped_linear.h"
#include "linear.h"
#include "routing.h"
#include "rowwise.h"

namespace tectum {
namespace {

template <class T>
constexpr Kernels<T> make_kernels() {
  return {linear<T, T>,
          linear<T, float>,
          norm<T>,
          norm_heads<T>,
          rotary<T>,
          write_cache<T, T>,
          attention<T, T>,
          sigmoid_gate<T>,
          causal_conv<T>,
          delta_rule<T>,
          grouped_linear<T, T>,
          grouped_linear<T, float>,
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
