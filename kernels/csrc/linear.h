// A linear layer: a GEMM on packed weights, with a task for each panel and block of rows.
#pragma once

#include <memory>

#include "panel_int4.h"
#include "panel_int8.h"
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

// One panel times the rows from `first` to `end`. Only 8-bit weights read `quantized`.
template <class T, class Out>
void multiply_panel(const LinearArgs<T, Out>& args, const Int8Group* quantized, Index panel,
                    Index first, Index end) {
  if (args.group_size == 0) {
    if (args.x.rows > kTileRows && args.x.rows <= kStreamedRows) {
      gemm_panel_streamed(args, panel);
    } else {
      gemm_panel(args, panel, first, end);
    }
  } else if (args.bits == 4) {
    gemm_panel_int4(args, panel, first, end);
  } else {
    gemm_panel_int8(args, quantized, panel, first, end);
  }
}

template <class T, class Out>
void linear(const LinearArgs<T, Out>& args) {
  const Index row_blocks = ceil_div(args.x.rows, kLinearTaskRows);
  const auto quantized = args.bits == 8 ? quantize_rows(args.x) : nullptr;
  parallel_for(args.panel_count() * row_blocks, [&](Index task) {
    const Index panel = task / row_blocks, first = task % row_blocks * kLinearTaskRows;
    multiply_panel(args, quantized.get(), panel, first, min(args.x.rows, first + kLinearTaskRows));
  });
}

}  // namespace
}  // namespace tectum
