// A linear layer: a GEMM on packed weights, with a task for each panel and block of rows.
#pragma once

#include <memory>

#include "panel_int8.h"
#include "panel_weight_only.h"
#include "rowwise.h"

namespace tectum {
namespace {

// Dynamic quantization of the activations, for 8-bit weights (W8A8).
template <class T>
std::unique_ptr<Int8Group[]> quantize_rows(const Matrix<T>& x) {
  const Index groups = ceil_div(x.cols, kInt8Group);
  std::unique_ptr<Int8Group[]> quantized(new Int8Group[x.rows * groups]);
  for_each_row(x.rows, [&](Index row) {
    for (Index i = 0; i < groups; ++i) {
      quantized[row * groups + i] = quantize(x.row(row) + i * kInt8Group, x.cols - i * kInt8Group);
    }
  });
  return quantized;
}

// One panel times the rows from `first` to `end`. 8-bit integers read `quantized`, and others `x`.
template <class T, class Out>
void multiply_panel(const LinearArgs<T, Out>& args, const Matrix<Operand<T>>& x,
                    const Int8Group* quantized, Index panel, Index first, Index end) {
  if (args.format == WeightFormat::kPlain) {
    if (x.rows <= kTileRows) {
      gemm_panel(args, x, panel, first, end);
    } else if constexpr (!std::is_same_v<T, Operand<T>>) {
      gemm_panel_widened(args, x, panel, first, end);
    } else if (x.rows <= kStreamedRows) {
      gemm_panel_streamed(args, x, panel);
    } else {
      gemm_panel(args, x, panel, first, end);
    }
  } else if (args.format == WeightFormat::kInt4) {
    gemm_panel_weight_only<Int4Codes>(args, x, panel, first, end);
  } else if (args.format == WeightFormat::kFp8) {
    gemm_panel_weight_only<Fp8Codes>(args, x, panel, first, end);
  } else {
    gemm_panel_int8(args, quantized, panel, first, end);
  }
}

template <class T, class Out>
void multiply_all(const LinearArgs<T, Out>& args, const Matrix<Operand<T>>& x,
                  const Int8Group* quantized) {
  const Index rows = args.x.rows, row_blocks = ceil_div(rows, kLinearTaskRows);
  parallel_for(args.panel_count() * row_blocks, [&](Index task) {
    const Index panel = task / row_blocks, first = task % row_blocks * kLinearTaskRows;
    multiply_panel(args, x, quantized, panel, first, min(rows, first + kLinearTaskRows));
  });
}

// Widens a slab of rows at a time, which then stays in the cache while every panel passes it.
template <class T, class Out>
void widen_and_multiply(const LinearArgs<T, Out>& args) {
  // With a cache line of padding, rows whose length is a power of two do not evict each other.
  const Index slab_rows = min(args.x.rows, kLinearTaskRows), stride = args.x.cols + kLineFloats;
  const std::unique_ptr<float[]> widened(new float[slab_rows * stride]);
  for (Index first = 0; first < args.x.rows; first += slab_rows) {
    LinearArgs<T, Out> slab = args;
    slab.x.rows = min(slab_rows, args.x.rows - first);
    slab.out.data = args.out.row(first);
    if (args.addend.rows) slab.addend.data = args.addend.row(first);
    const Matrix<float> x{widened.get(), slab.x.rows, args.x.cols, stride};
    for_each_row(x.rows,
                 [&](Index row) { copy_as_operand(args.x.row(first + row), x.cols, x.row(row)); });
    multiply_all(slab, x, nullptr);
  }
}

template <class T, class Out>
void linear(const LinearArgs<T, Out>& args) {
  if (args.format == WeightFormat::kInt8) {
    multiply_all(args, {}, quantize_rows(args.x).get());
  } else if constexpr (std::is_same_v<T, Operand<T>>) {
    multiply_all(args, args.x, nullptr);
  } else {
    widen_and_multiply(args);
  }
}

}  // namespace
}  // namespace tectum
