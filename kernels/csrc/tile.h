// The register tile behind every GEMM, in linear layers and in attention.
//
// Each result is one chain of multiply-adds in ascending order of the shared dimension. The tile's
// shape decides only which chains run together, so a row has the same bits in any batch.
#pragma once

#include "vector_math.h"

namespace tectum {
namespace {

// How many values of T one lane multiplies in one step.
template <class T>
constexpr Index kDepth = 4 / sizeof(T);

// Memory to fetch into the cache during a product: `spacing` bytes for each vector of b.
struct Prefetch {
  const char* start;
  Index spacing;
};

template <int Rows, int Vectors, class Sum = Vec>
struct Tile {
  static constexpr Index kRunSteps = 8;

  Sum sums[Rows][Vectors];

  // Adds a @ b. Row r of a starts at a + r * a_stride; b[v] moves on by b_stride at each step.
  template <bool Fetches = false, class T>
  [[gnu::always_inline]] void multiply(const T* a, Index a_stride, const T* const (&b)[Vectors],
                                       Index b_stride, Index steps, Prefetch prefetch = {}) {
    Index step = 0;
    if constexpr (kEmulatesBFloat16Dot && std::is_same_v<T, BFloat16> && Rows > 1) {
      for (; step + kRunSteps <= steps; step += kRunSteps) {
        multiply_run<Fetches>(a, a_stride, b, b_stride, step, prefetch);
      }
    }
    for (; step < steps; ++step) {
      Words columns[Vectors];
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        std::memcpy(&columns[v], b[v] + step * b_stride, sizeof(Words));
        if constexpr (Fetches)
          __builtin_prefetch(prefetch.start + (step * Vectors + v) * prefetch.spacing);
      }
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        std::uint32_t word;
        std::memcpy(&word, a + r * a_stride + step * kDepth<T>, sizeof word);
        const Words row = Words{} + word;
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) {
          if constexpr (std::is_same_v<T, float>) {
            sums[r][v] = multiply_add((Vec)row, (Vec)columns[v], sums[r][v]);
          } else if constexpr (std::is_same_v<T, std::int8_t>) {
            sums[r][v] = dot_int8(sums[r][v], row, columns[v]);
          } else {
            sums[r][v] = dot_bfloat16(sums[r][v], row, columns[v]);
          }
        }
      }
    }
  }

  // Does kRunSteps steps of `multiply` with the same result, for builds that have to widen bfloat16
  // to float. Each row's values for those steps are widened together first, so that each then costs
  // one load and no arithmetic.
  template <bool Fetches>
  [[gnu::always_inline]] void multiply_run(const BFloat16* a, Index a_stride,
                                           const BFloat16* const (&b)[Vectors], Index b_stride,
                                           Index first, Prefetch prefetch) {
    using Run = std::uint32_t __attribute__((vector_size(4 * kRunSteps)));
    float rows[Rows][2][kRunSteps];
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      Run pairs;
      std::memcpy(&pairs, a + r * a_stride + 2 * first, sizeof pairs);
      // Not widen_half: a run may be wider than this build can pass to a function.
      const Run low = pairs << 16, high = pairs & 0xFFFF0000u;
      std::memcpy(rows[r][0], &low, sizeof low);
      std::memcpy(rows[r][1], &high, sizeof high);
    }
    // Left as a loop, so that the values are read from memory and not shuffled out of registers.
#pragma GCC unroll 1
    for (Index i = 0; i < kRunSteps; ++i) {
      const Index step = first + i;
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Vec columns[Vectors];
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) {
          const Words pairs = read_lanes<Words>(b[v] + step * b_stride, kLanes);
          columns[v] = widen_half(pairs, half);
          if (Fetches && half)
            __builtin_prefetch(prefetch.start + (step * Vectors + v) * prefetch.spacing);
        }
        each([&](int r, int v, Vec& sum) {
          sum = multiply_add(splat(rows[r][half][i]), columns[v], sum);
        });
      }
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
