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

// LayerNorm, or RMSNorm when `bias` is null; times silu(gate) if there is one. `out` may be `x`.
template <class In, class T>
void normalize(const In* x, Index width, const float* weight, const float* bias, float epsilon,
               T* out, const T* gate = nullptr) {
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
    if (gate) {
      const Vec opening = load(gate + i, width - i);
      value *= times_sigmoid<T>(opening, opening);
    }
    store(out + i, value, width - i);
  }
}

template <class T>
void norm(const NormArgs<T>& args) {
  for_each_row(args.x.rows, [&](Index row) {
    normalize(args.x.row(row), args.x.cols, args.weight.data, args.bias.data, args.epsilon,
              args.out.row(row));
  });
}

template <class T>
void norm_heads(const HeadNormArgs<T>& args) {
  for_each_row(args.x.rows, [&](Index row) {
    for (Index head = 0; head < args.x.cols; head += args.weight.cols) {
      T* x = args.x.row(row) + head;
      const T* gate = args.gate.rows ? args.gate.row(row) + head : nullptr;
      normalize(x, args.weight.cols, args.weight.data, nullptr, args.epsilon, x, gate);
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
