// A linear layer on packed weights, cut into tasks.
#pragma once

#include <memory>

#include "panel_int4.h"
#include "panel_int8.h"
#include "rowwise.h"

namespace tectum {
namespace {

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

template <class T, class Out>
void linear(const LinearArgs<T, Out>& args) {
  const Index row_blocks = ceil_div(args.x.rows, kLinearTaskRows);
  const Index panels = args.group_size ? args.words.rows : args.panels.rows;
  const auto quantized = args.bits == 8 ? quantize_rows(args.x) : nullptr;
  parallel_for(panels * row_blocks, [&](Index task) {
    const Index panel = task / row_blocks, first = task % row_blocks * kLinearTaskRows;
    const Index end = lesser(args.x.rows, first + kLinearTaskRows);
    if (!args.group_size && args.x.rows > kTileRows && args.x.rows <= kStreamedRows)
      return stream_panel(args, panel);
    if (!args.group_size) return apply_panel(args, panel, first, end);
    if (args.bits == 4) return apply_int4_panel(args, panel, first, end);
    apply_int8_panel(args, quantized.get(), panel, first, end);
  });
}

}  // namespace
}  // namespace tectum
