// The register tile behind every GEMM, in linear layers and in attention.
//
// Each result is one chain of multiply-adds in ascending order of the shared dimension. The tile's
// shape decides only which chains run together, so a row has the same bits in any batch.
#pragma once

#include "fp8.h"

namespace tectum {
namespace {

constexpr Index kLineBytes = 64, kLineFloats = kLineBytes / sizeof(float);
constexpr int kVectorsPerLine = kLineFloats / kLanes;

// How many values of T one lane multiplies in one step. FP8 is multiplied as float.
template <class T>
constexpr Index kDepth = std::is_same_v<T, Fp8> ? 1 : 4 / sizeof(T);

// The type in which a product takes its left side. A build with no bfloat16 dot product has to
// widen both sides to float. The left is widened beforehand, because every column reuses it.
template <class T>
using Operand = std::conditional_t<kEmulatesBFloat16Dot, float, T>;

template <class T, class To>
inline void copy_as_operand(const T* from, Index count, To* to) {
  if constexpr (std::is_same_v<T, To>) {
    std::memcpy(to, from, count * sizeof(T));
  } else {
    for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
  }
}

// Widens `lines` of a product's right side, each of `width` pairs, to two lines of floats each.
inline void widen_lines(const BFloat16* from, Index lines, Index width, float* to) {
  for (Index line = 0; line < lines; ++line, from += 2 * width, to += 2 * width) {
    for (Index i = 0; i < width; i += kLanes) {
      const Words pairs = read_lanes<Words>(from + 2 * i, kLanes);
      store(to + i, widen_half(pairs, 0));
      store(to + width + i, widen_half(pairs, 1));
    }
  }
}

// The same for FP8, whose lines hold one value in each place. They are divided by kFp8Factor.
inline void widen_lines(const Fp8* from, Index lines, Index width, float* to) {
  for (Index i = 0; i < lines * width; i += kFloat16Lanes) {
    Vec values[kFp8Vectors];
    widen_fp8<true>(from + i, values);
    for (int v = 0; v < kFp8Vectors; ++v) store(to + i + v * kLanes, values[v]);
  }
}

// The compiler must finish every earlier store here, and load again whatever it needs later.
inline void compiler_barrier() { asm volatile("" : : : "memory"); }

// sum = multiply_add(a, b, sum), in the same register. Given two steps of a chain in one loop, GCC
// moves sums from register to register, and then runs out of them.
[[gnu::always_inline]] inline void multiply_add_in_place(Vec a, Vec b, Vec& sum) {
#if defined(__FMA__) && !defined(TECTUM_SOFTWARE_AVX512)
  asm("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = multiply_add(a, b, sum);
#endif
}

// Memory to fetch into the cache during a product: `spacing` bytes for each vector of b.
struct Prefetch {
  const char* start;
  Index spacing;
};

// The kDepth<T> values at `from`, in every lane.
template <class T>
inline Words broadcast(const T* from) {
  std::uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return Words{} + word;
}

// One step of a chain. Each lane of a and b holds kDepth<T> values.
template <class T, class Sum>
inline Sum multiply_step(Sum sum, Words a, Words b) {
  if constexpr (std::is_same_v<T, float>) {
    return multiply_add((Vec)a, (Vec)b, sum);
  } else if constexpr (std::is_same_v<T, std::int8_t>) {
    return dot_int8(sum, a, b);
  } else {
    return dot_bfloat16(sum, a, b);
  }
}

template <int Rows, int Vectors, class Sum = Vec>
struct Tile {
  Sum sums[Rows][Vectors];

  // Adds a @ b. Row r of a starts at a + r * a_stride; b[v] moves on by b_stride at each step.
  template <bool Fetches = false, class T>
  [[gnu::always_inline]] void multiply(const T* a, Index a_stride, const T* const (&b)[Vectors],
                                       Index b_stride, Index steps, Prefetch prefetch = {}) {
    for (Index step = 0; step < steps; ++step) {
      Words columns[Vectors];
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        std::memcpy(&columns[v], b[v] + step * b_stride, sizeof(Words));
        if (Fetches && v % kVectorsPerLine == 0)
          __builtin_prefetch(prefetch.start + (step * Vectors + v) * prefetch.spacing);
      }
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const Words row = broadcast(a + r * a_stride + step * kDepth<T>);
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v)
          sums[r][v] = multiply_step<T>(sums[r][v], row, columns[v]);
      }
    }
  }

  // The same, for an `Operand` that has been widened. It widens b as it goes, which suits a b that
  // is used only once.
  template <bool Fetches = false>
  [[gnu::always_inline]] void multiply(const float* a, Index a_stride,
                                       const BFloat16* const (&b)[Vectors], Index b_stride,
                                       Index steps, Prefetch prefetch = {}) {
    for (Index step = 0; step < steps; ++step) {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Vec columns[Vectors];
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) {
          columns[v] = widen_half(read_lanes<Words>(b[v] + step * b_stride, kLanes), half);
          if (Fetches && half && v % kVectorsPerLine == 0)
            __builtin_prefetch(prefetch.start + (step * Vectors + v) * prefetch.spacing);
        }
        each([&](int r, int v, Vec& sum) {
          multiply_add_in_place(splat(a[r * a_stride + 2 * step + half]), columns[v], sum);
        });
      }
    }
  }

  // The same for FP8, which gives the product divided by kFp8Factor. Each run of kFp8Vectors
  // vectors of b must be contiguous, and is read whole.
  [[gnu::always_inline]] void multiply(const float* a, Index a_stride,
                                       const Fp8* const (&b)[Vectors], Index b_stride,
                                       Index steps) {
    for (Index step = 0; step < steps; ++step) {
      Vec columns[round_up(Vectors, kFp8Vectors)];
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; v += kFp8Vectors) {
        widen_fp8<true>(b[v] + step * b_stride, columns + v);
      }
      each([&](int r, int v, Vec& sum) {
        sum = multiply_add(splat(a[r * a_stride + step]), columns[v], sum);
      });
    }
  }

  // Calls visit(r, v, sum), unrolled so that the sums stay in registers.
  template <class Visit>
  [[gnu::always_inline]] void each(const Visit& visit) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) visit(r, v, sums[r][v]);
    }
  }

  [[gnu::always_inline]] void clear() {
    each([](int, int, Vec& sum) { sum = Vec{}; });
  }

  [[gnu::always_inline]] void load_from(const float* from, Index stride) {
    each([&](int r, int v, Vec& sum) { sum = load(from + r * stride + v * kLanes); });
  }

  [[gnu::always_inline]] void store_to(float* out, Index stride) {
    each([&](int r, int v, Vec& sum) { store(out + r * stride + v * kLanes, sum); });
  }
};

// Calls body<min(count, Most)>(), turning a tile's run-time size into a constant.
template <int Most, class Body>
inline void dispatch_size(Index count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return dispatch_size<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

}  // namespace
}  // namespace tectum
