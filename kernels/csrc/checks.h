// Checks shapes and indices before a kernel runs, so that a caller's mistake is an exception
// rather than a stray write.
#pragma once

#include <stdexcept>

#include "ops.h"

namespace tectum {

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

template <class T>
bool has_shape(const Matrix<T>& matrix, Index rows, Index cols) {
  return matrix.rows == rows && matrix.cols == cols;
}

template <class T, class Out>
void check(const LinearArgs<T, Out>& args, Index panel_width) {
  const Index width = args.activation == Activation::kGatedSilu ? panel_width / 2 : panel_width;
  require(args.x.cols % 2 == 0, "linear: the number of input features must be even");
  const Index panels = ceil_div(args.out.cols, width), group = args.group_size;
  require(
      group == 0 || (args.bits == 8 && group == kInt8Group) ||
          (args.bits == 4 && group > 0 && group % kInt4PerWord == 0 && args.x.cols % group == 0),
      "linear: a 4-bit group must be a multiple of 8 that divides the input features, and an "
      "8-bit group must be 64");
  require(group
              ? has_shape(args.words, panels,
                          ceil_div(args.x.cols, group) * (1 + group * args.bits / 32) * panel_width)
              : has_shape(args.panels, panels, args.x.cols * panel_width),
          "linear: the weights do not match the input and output widths");
  require(args.addend.rows == 0 ||
              has_shape(args.addend, args.x.rows, args.out.cols * (panel_width / width)),
          "linear: the addend must have a value for each row and output feature");
  require(args.out.rows == args.x.rows, "linear: input and output must have the same rows");
  require(args.bias.rows == 0 || has_shape(args.bias, panels, panel_width),
          "linear: the bias does not match the weights");
}

template <class T>
void check(const NormArgs<T>& args) {
  require(has_shape(args.out, args.x.rows, args.x.cols) && has_shape(args.weight, 1, args.x.cols) &&
              (args.bias.rows == 0 || has_shape(args.bias, 1, args.x.cols)),
          "norm: input, output, weight and bias must have the same width");
}

template <class T>
void check(const HeadNormArgs<T>& args) {
  require(args.weight.rows == 1 && args.weight.cols > 0 && args.x.cols % args.weight.cols == 0,
          "norm_heads: a row must hold whole heads");
}

template <class T>
void check(const RotaryArgs<T>& args) {
  require(args.cos.cols > 0 && args.x.cols % (2 * args.cos.cols) == 0 &&
              args.cos.rows == args.x.rows && has_shape(args.sin, args.cos.rows, args.cos.cols),
          "rotary: cos and sin must hold half a head for each row");
}

template <class T>
void check(const Pages<T>& pages) {
  require(pages.head_size > 0 && pages.head_size <= kMaxHeadSize && pages.head_size % 2 == 0,
          "pages: the head size must be even and at most 256");
  require(pages.page_size > 0 && pages.page_size % kKeyGroup == 0,
          "pages: the page size must be a multiple of 16");
  require(pages.keys.rows > 0 && has_shape(pages.values, pages.keys.rows, pages.keys.cols) &&
              pages.keys.cols % (pages.page_size * pages.padded_head_size()) == 0,
          "pages: keys and values must hold the same whole pages");
}

template <class T>
void check(const CacheWriteArgs<T>& args) {
  check(args.pages);
  const Index rows = args.slot_mapping.cols, width = args.pages.keys.rows * args.pages.head_size;
  require(args.slot_mapping.rows == 1 && has_shape(args.keys, rows, width) &&
              has_shape(args.values, rows, width),
          "write_cache: keys and values must have a row per slot and the cache's heads");
  for (Index row = 0; row < rows; ++row) {
    require(args.slot_mapping.data[row] >= 0 && args.slot_mapping.data[row] < args.pages.slots(),
            "write_cache: a slot lies outside the cache");
  }
}

template <class T>
void check(const AttentionArgs<T>& args) {
  check(args.pages);
  const Index rows = args.queries.rows, sequences = args.sequences(), sets = args.key_sets();
  require(args.queries.cols % (args.pages.keys.rows * args.pages.head_size) == 0 &&
              has_shape(args.out, rows, args.queries.cols),
          "attention: the query heads must be a multiple of the key heads");
  require(sequences >= 0 && args.query_start_loc.rows == 1 && sets > 0 &&
              has_shape(args.key_ranges, rows, 2 * sets) &&
              args.block_table.rows == sequences * sets,
          "attention: each set of keys needs pages for each sequence and a range for each row");
  const std::int32_t* starts = args.query_start_loc.data;
  require(starts[0] == 0 && starts[sequences] == rows, "attention: sequences must cover the rows");
  const Index page_count = args.pages.slots() / args.pages.page_size;
  for (Index table = 0; table < sequences * sets; ++table) {
    const Index sequence = table / sets;
    require(starts[sequence] <= starts[sequence + 1] && starts[sequence + 1] <= rows,
            "attention: row starts must ascend");
    Index end = 0;
    for (Index row = starts[sequence]; row < starts[sequence + 1]; ++row) {
      const std::int32_t* range = args.key_ranges.row(row) + table % sets * 2;
      require(range[0] >= 0 && range[0] <= range[1], "attention: a key range is reversed");
      if (range[1] > end) end = range[1];
    }
    const Index used = ceil_div(end, args.pages.page_size);
    require(used <= args.block_table.cols, "attention: a key range is longer than the page table");
    for (Index i = 0; i < used; ++i) {
      const Index page = args.block_table.row(table)[i];
      require(page >= 0 && page < page_count, "attention: a page lies outside the cache");
    }
  }
}

}  // namespace tectum
