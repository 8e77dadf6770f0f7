// The product with 4-bit or FP8 weights, with activations in the model's dtype (W4A16 and
// W8A16). A group's codes are summed as one chain. The groups' sums are then scaled, and added up
// in order. Both paths below do just that, so a row has the same bits in any batch.
#pragma once

#include "weight_codes.h"

namespace tectum {
namespace {

// The rows whose sums fit in registers, beside the codes that are being decoded.
constexpr int kFusedTileRows = 4;
// Up to this many rows, decoding again for each tile is quicker than decoding into the cache.
// Lookups cost least, because they run beside the dot products.
template <class X>
constexpr Index kFusedRows = (kLooksUp<X> ? 4 : 2) * kFusedTileRows;
// How many independent sums keep the multipliers busy. Builds with a narrow tile have only sixteen
// registers, and would spill more.
constexpr int kChains = 2 * kTileVectors;

template <class Codes>
constexpr Index kLineWords = kLineFeatures * Codes::kBits / 32 * kPanelWidth;

template <class Codes>
constexpr Index words_of_group(Index features) {
  return kPanelWidth + ceil_div(features, kLineFeatures) * kLineWords<Codes>;
}

template <class Codes, int Rows>
[[gnu::always_inline]] inline void add_scaled(Tile<Rows, kTileVectors>& group,
                                              const std::int32_t* header, float* sums) {
  group.each([&](int r, int v, Vec& sum) {
    float* to = sums + r * kPanelWidth + v * kLanes;
    store(to, multiply_add(sum, Codes::scale(header, v), load(to)));
  });
}

// For a few rows: multiplies codes as it decodes them. One row has too few chains to hide the
// latency of a multiply-add, so several whole groups run side by side.
template <class Codes, int Rows, int Groups, class X>
[[gnu::noinline]] void add_groups(const X* x, Index x_stride, const std::int32_t* words,
                                  Index group_size, float* sums) {
  const Index group_words = words_of_group<Codes>(group_size);
  Codes codes[Groups];
  Tile<Rows, kTileVectors> tiles[Groups];
  // The groups are read side by side, but they are fetched in the order in which they lie.
  const char* ahead =
      reinterpret_cast<const char*>(words + Groups * group_words) + kWeightPrefetchBytes / 2;
  const auto prefetch = [&](Index count) {
    for (Index i = 0; i < 4 * count; i += kLineBytes) __builtin_prefetch(ahead + i, 0, 2);
    ahead += 4 * count;
  };
#pragma GCC unroll 8
  for (int g = 0; g < Groups; ++g) {
    codes[g] = Codes(words + g * group_words);
    tiles[g].clear();
    prefetch(kPanelWidth);
  }
  const std::int32_t* line = words + kPanelWidth;
  for (Index start = 0; start < group_size; start += kLineFeatures, line += kLineWords<Codes>) {
#pragma GCC unroll 16
    for (int i = 0; i < kLineParts<X> * Groups; ++i) {
      const int part = i / Groups, g = i % Groups;
      if (part == 0) prefetch(kLineWords<Codes>);
      const X* features = x + g * group_size + start;
      codes[g].template decode<X>(
          line + g * group_words, part,
          [&](int step, int v, Words operand) __attribute__((always_inline)) {
#pragma GCC unroll 8
            for (int r = 0; r < Rows; ++r) {
              Vec& sum = tiles[g].sums[r][v];
              sum = multiply_step<X>(sum, broadcast(features + r * x_stride + step * kDepth<X>),
                                     operand);
            }
          });
    }
  }
#pragma GCC unroll 8
  for (int g = 0; g < Groups; ++g) add_scaled<Codes>(tiles[g], words + g * group_words, sums);
}

// Decodes the groups of `features` inputs to the layout of an ordinary panel.
template <class Codes, class X>
void decode_slice(const std::int32_t* words, Index group_size, Index features, X* slice) {
  for (Index start = 0; start < features; start += group_size) {
    const Codes codes(words);
    words += kPanelWidth;
    const Index end = min(features, start + group_size);
    for (Index at = start; at < end; at += kLineFeatures, words += kLineWords<Codes>) {
#pragma GCC unroll 8
      for (int part = 0; part < kLineParts<X>; ++part) {
        codes.template decode<X>(words, part, [&](int step, int v, Words operand) {
          X* to = slice + at * kPanelWidth + (step * kPanelWidth + v * kLanes) * kDepth<X>;
          std::memcpy(to, &operand, sizeof operand);
        });
      }
    }
  }
}

// Adds the product with a decoded slice. Its rows of x are too short for the hardware prefetcher,
// so it fetches those of the next tile, and later codes as `prefetch` says.
template <class Codes, int Rows, class X>
[[gnu::noinline]] void add_slice(const X* x, Index x_stride, const std::int32_t* words,
                                 const X* slice, Index group_size, Index features, float* sums,
                                 Prefetch prefetch) {
  for (Index start = 0; start < features; start += group_size) {
    const Index count = min(group_size, features - start);
    for (Index i = 0; i < count; i += kLineBytes / sizeof(X)) {
      for (int r = 0; r < Rows; ++r) __builtin_prefetch(x + (Rows + r) * x_stride + start + i);
    }
    const X* columns[kTileVectors];
    for (int v = 0; v < kTileVectors; ++v) {
      columns[v] = slice + start * kPanelWidth + v * kLanes * kDepth<X>;
    }
    Tile<Rows, kTileVectors> tile;
    tile.clear();
    tile.template multiply<true>(x + start, x_stride, columns, kPanelWidth * kDepth<X>,
                                 count / kDepth<X>, prefetch);
    prefetch.start += count / kDepth<X> * kTileVectors * prefetch.spacing;
    add_scaled<Codes>(tile, words, sums);
    compiler_barrier();  // GCC would otherwise keep a second copy of the sums, on the stack.
    words += words_of_group<Codes>(group_size);
  }
}

// Adds the product with whole groups.
template <class Codes, class X>
void multiply_fused(const Matrix<const X>& x, const std::int32_t* words, Index group_size,
                    float* sums) {
  const Index groups = x.cols / group_size, group_words = words_of_group<Codes>(group_size);
  // Several tiles of rows take turns with a few groups, which stay in the L1 cache.
  const Index at_once = x.rows <= kFusedTileRows ? groups : 2 * kMaxScaleGroup / group_size;
  for (Index first = 0; first < groups; first += at_once) {
    const Index end = min(groups, first + at_once);
    for (Index row = 0; row < x.rows; row += kFusedTileRows) {
      dispatch_size<kFusedTileRows>(x.rows - row, [&]<int Rows>() {
        for (Index group = first; group < end;) {
          dispatch_size<ceil_div(kChains, Rows * kTileVectors)>(end - group, [&]<int Groups>() {
            add_groups<Codes, Rows, Groups>(x.row(row) + group * group_size, x.stride,
                                            words + group * group_words, group_size,
                                            sums + row * kPanelWidth);
            group += Groups;
          });
        }
      });
    }
  }
}

// Adds the product with any groups. Each slice of them is decoded once, for all of the rows.
template <class Codes, class X>
void multiply_sliced(const Matrix<const X>& x, const std::int32_t* words, Index group_size,
                     float* sums) {
  constexpr Index kSliceFeatures = 2 * kMaxScaleGroup;
  alignas(64) X slice[kSliceFeatures * kPanelWidth];
  const Index groups = kSliceFeatures / group_size, tiles = ceil_div(x.rows, kTileRows);
  const Index slice_words = groups * words_of_group<Codes>(group_size);
  const Index slice_vectors = groups * group_size / kDepth<X> * kTileVectors;
  for (Index start = 0; start < x.cols; start += groups * group_size, words += slice_words) {
    const Index features = min(groups * group_size, x.cols - start);
    decode_slice<Codes>(words, group_size, features, slice);
    for (Index tile = 0; tile < tiles; ++tile) {
      // Each tile fetches its own part of the next slice.
      const Prefetch prefetch{
          reinterpret_cast<const char*>(words + slice_words + tile * slice_words / tiles),
          ceil_div(4 * slice_words, tiles * slice_vectors)};
      const Index row = tile * kTileRows;
      dispatch_size<kTileRows>(x.rows - row, [&]<int Rows>() {
        add_slice<Codes, Rows>(x.row(row) + start, x.stride, words, slice, group_size, features,
                               sums + row * kPanelWidth, prefetch);
      });
    }
  }
}

template <class Codes, class T>
struct WeightOnlyProduct {
  using X = Operand<T>;
  // Tiles of one row leave each row in one piece, since groups need not begin where lines do.
  using Input = PackedRows<Line<X>, 1>;

  static void multiply(const Panels& panels, const Input& x, const Block& block, BlockSums& sums) {
    const Index rows = block.rows, group_size = x.group_size;
    // A short last group always goes by a slice.
    const Index fused_groups = rows <= kFusedRows<X> ? x.features / group_size : 0;
    const Index fused = fused_groups * group_size, stride = x.tile_stride * Input::kFeatures;
    const X* first = x.at(block.first_row, 0)->values;
    for (Index panel = 0; panel < block.panels; ++panel) {
      float* to = sums.of_panel[panel][0];
      std::memset(to, 0, rows * kPanelWidth * sizeof(float));
      const auto* words =
          reinterpret_cast<const std::int32_t*>(panels.at(block.first_panel + panel));
      multiply_fused<Codes, X>({first, rows, fused, stride}, words, group_size, to);
      multiply_sliced<Codes, X>({first + fused, rows, x.features - fused, stride},
                                words + fused_groups * words_of_group<Codes>(group_size),
                                group_size, to);
    }
  }
};

}  // namespace
}  // namespace tectum
