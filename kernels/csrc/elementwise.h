// Small steps that torch could do, were it not that a replay repeats only our own kernels.
#pragma once

#include "rowwise.h"

namespace tectum {
namespace {

inline void clear(const ClearArgs& args) {
  for_each_row(args.out.rows, [&](Index row) {
    std::memset(args.out.row(row), 0, args.out.cols * sizeof(float));
  });
}

template <class In, class T>
void copy(const CopyArgs<In, T>& args) {
  for_each_row(args.x.rows, [&](Index row) {
    const In* x = args.x.row(row);
    for (Index i = 0; i < args.out.cols; i += kLanes) {
      const Index count = min(kLanes, args.out.cols - i);
      const In* from = x + i;
      In picked[kLanes];
      if (args.features.rows) {
        for (Index lane = 0; lane < count; ++lane) picked[lane] = x[args.features.data[i + lane]];
        from = picked;
      }
      store(args.out.row(row) + i, load(from, count), count);
    }
  });
}

template <class T>
void multiply(const MultiplyArgs<T>& args) {
  for_each_row(args.x.rows, [&](Index row) {
    T* x = args.x.row(row);
    for (Index i = 0; i < args.x.cols; i += kLanes) {
      const Index count = args.x.cols - i;
      store(x + i, load(x + i, count) * load(args.factors.row(row) + i, count), count);
    }
  });
}

}  // namespace
}  // namespace tectum
