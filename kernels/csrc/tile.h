// The register tile behind every matrix product.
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
            sums[r][v] = dot_quads(sums[r][v], row, columns[v]);
          } else {
            sums[r][v] = dot_pairs(sums[r][v], row, columns[v]);
          }
        }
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
inline void with_size(Index count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_size<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

}  // namespace
}  // namespace tectum
