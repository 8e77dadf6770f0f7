// Operations that treat each row alone: RMSNorm, LayerNorm, gates and the rotary embedding (RoPE).
#pragma once

#include "thread_pool.h"
#include "vector_math.h"

namespace tectum {
namespace {

template <class Body>
void for_each_row(Index rows, const Body& body) {
  constexpr Index kTaskRows = 32;
  parallel_for(ceil_div(rows, kTaskRows), [&](Index task) {
    const Index end = min(rows, (task + 1) * kTaskRows);
    for (Index row = task * kTaskRows; row < end; ++row) body(row);
  });
}

// LayerNorm, or RMSNorm when `bias` is null. Calls take(i, the vector of results from i on).
template <class In, class Take>
void normalize(const In* x, Index width, const float* weight, const float* bias, float epsilon,
               const Take& take) {
  float mean = 0;
  if (bias) {
    Vec total = {};
    for (Index i = 0; i < width; i += kLanes) total += load(x + i, width - i);
    mean = reduce_sum(total) / width;
  }
  const auto deviation = [&](Index i) {
    return lane_numbers() < int(width - i) ? load(x + i, width - i) - mean : Vec{};
  };
  Vec squares = {};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec value = deviation(i);
    squares = multiply_add(value, value, squares);
  }
  const float scale = 1.0f / __builtin_sqrtf(reduce_sum(squares) / width + epsilon);
  for (Index i = 0; i < width; i += kLanes) {
    Vec value = deviation(i) * scale * load(weight + i, width - i);
    if (bias) value += load(bias + i, width - i);
    take(i, value);
  }
}

template <class T>
void norm(const NormArgs<T>& args) {
  const Index width = args.x.cols;
  for_each_row(args.x.rows, [&](Index row) {
    T* out = args.out.row(row);
    normalize(args.x.row(row), width, args.weight.data, args.bias.data, args.epsilon,
              [&](Index i, Vec value) { store(out + i, value, width - i); });
  });
}

inline void add_norm(const AddNormArgs& args) {
  const Index width = args.x.cols;
  for_each_row(args.x.rows, [&](Index row) {
    float* residual = args.residual.row(row);
    normalize(
        args.x.row(row), width, args.weight.data, nullptr, args.epsilon, [&](Index i, Vec value) {
          store(residual + i, (load(residual + i, width - i) + value) * args.scale, width - i);
        });
  });
}

template <class T>
void norm_heads(const HeadNormArgs<T>& args) {
  const Index width = args.weight.cols;
  for_each_row(args.x.rows, [&](Index row) {
    for (Index head = 0; head < args.x.cols; head += width) {
      T* x = args.x.row(row) + head;
      const T* gate = args.gate.rows ? args.gate.row(row) + head : nullptr;
      normalize(x, width, args.weight.data, nullptr, args.epsilon, [&](Index i, Vec value) {
        if (gate) {
          const Vec opening = load(gate + i, width - i);
          value *= times_sigmoid<T>(opening, opening);
        }
        store(x + i, value, width - i);
      });
    }
  });
}

template <class T>
void sigmoid_gate(const SigmoidGateArgs<T>& args) {
  for_each_row(args.x.rows, [&](Index row) {
    T* x = args.x.row(row);
    for (Index i = 0; i < args.x.cols; i += kLanes) {
      const Index count = args.x.cols - i;
      const Vec gate =
          args.gate.rows ? load(args.gate.row(row) + i, count) : splat(*args.row_gate.row(row));
      store(x + i, times_sigmoid<T>(load(x + i, count), gate), count);
    }
  });
}

template <class T>
void rotary(const RotaryArgs<T>& args) {
  const Index half = args.cos.cols;
  for_each_row(args.x.rows, [&](Index row) {
    for (Index i = 0; i < half; i += kLanes) {
      const Index count = half - i;
      const Vec cos = load(args.cos.row(row) + i, count), sin = load(args.sin.row(row) + i, count);
      for (Index head = 0; head < args.x.cols; head += args.head_size) {
        T* x = args.x.row(row) + head + i;
        const Vec first = load(x, count), second = load(x + half, count);
        store(x, first * cos - second * sin, count);
        store(x + half, second * cos + first * sin, count);
      }
    }
  });
}

}  // namespace
}  // namespace tectum
