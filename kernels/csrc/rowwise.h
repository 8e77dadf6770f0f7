// Operations that treat each row alone: norms and the rotary embedding.
#pragma once

#include "thread_pool.h"
#include "vector_math.h"

namespace tectum {
namespace {

template <class Body>
void for_each_row(Index rows, const Body& body) {
  constexpr Index kTaskRows = 32;
  parallel_for(ceil_div(rows, kTaskRows), [&](Index task) {
    const Index end = lesser(rows, (task + 1) * kTaskRows);
    for (Index row = task * kTaskRows; row < end; ++row) body(row);
  });
}

template <class T>
void norm(const NormArgs<T>& args) {
  const Index width = args.x.cols;
  const bool centred = args.bias.rows > 0;
  for_each_row(args.x.rows, [&](Index row) {
    const float* x = args.x.row(row);
    float mean = 0;
    if (centred) {
      Vec total = {};
      for (Index i = 0; i < width; i += kLanes) total += load(x + i, width - i);
      mean = sum_lanes(total) / width;
    }
    const auto deviation = [&](Index i) {
      return lane_numbers() < int(width - i) ? load(x + i, width - i) - mean : Vec{};
    };
    Vec squares = {};
    for (Index i = 0; i < width; i += kLanes) {
      const Vec value = deviation(i);
      squares = multiply_add(value, value, squares);
    }
    const float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / width + args.epsilon);
    for (Index i = 0; i < width; i += kLanes) {
      Vec value = deviation(i) * scale * load(args.weight.data + i, width - i);
      if (centred) value += load(args.bias.data + i, width - i);
      store(args.out.row(row) + i, value, width - i);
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
      for (Index head = 0; head < args.x.cols; head += 2 * half) {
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
