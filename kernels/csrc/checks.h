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

inline bool all_below(const Matrix<std::int32_t>& indices, Index end) {
  for (Index row = 0; row < indices.rows; ++row) {
    for (Index i = 0; i < indices.cols; ++i) {
      if (indices.row(row)[i] < 0 || indices.row(row)[i] >= end) return false;
    }
  }
  return true;
}

inline Index words_per_output(WeightFormat format, Index group_size, Index features) {
  if (format == WeightFormat::kInt8) {
    require(group_size > 0 && group_size <= kMaxInt8Group && group_size % kInt8Line == 0,
            "linear: a group of 8-bit integers must be a multiple of 64, up to 1024");
    return round_up(features, group_size) / kInt8Line * (1 + kInt8Line / 4);
  }
  require(group_size > 0 && group_size <= kMaxScaleGroup && group_size % kLineFeatures == 0,
          "linear: a group of 4-bit or FP8 weights must be a multiple of 8, up to 128");
  const Index words_per_line = format == WeightFormat::kInt4 ? 1 : 2;
  return ceil_div(features, group_size) + ceil_div(features, kLineFeatures) * words_per_line;
}

template <class T, class Out>
void check(const LinearArgs<T, Out>& args, Index panel_width) {
  const Epilogue<Out>& epilogue = args.epilogue;
  const Index width = is_gated(epilogue.activation) ? panel_width / 2 : panel_width;
  require(args.x.cols > 0 && args.x.cols % 2 == 0,
          "linear: the number of input features must be even, and not 0");
  const Index panels = ceil_div(epilogue.out.cols, width);
  require(
      args.format == WeightFormat::kPlain
          ? has_shape(args.panels, panels, args.x.cols * panel_width)
          : has_shape(args.words, panels,
                      words_per_output(args.format, args.group_size, args.x.cols) * panel_width),
      "linear: the weights do not match the input and output widths");
  require(epilogue.addend.rows == 0 ||
              has_shape(epilogue.addend, args.x.rows, epilogue.out.cols * (panel_width / width)),
          "linear: the addend must have a value for each row and output feature");
  require(epilogue.out.rows == args.x.rows, "linear: input and output must have the same rows");
  require(epilogue.bias.rows == 0 || has_shape(epilogue.bias, panels, panel_width),
          "linear: the bias does not match the weights");
}

template <class T, class Out>
void check(const GroupedLinearArgs<T, Out>& args, Index panel_width) {
  require(args.experts > 0 && args.linear.panel_count() % args.experts == 0,
          "grouped_linear: every expert must have the same panels");
  require(args.linear.x.rows == args.pairs() || args.linear.x.rows == args.expert_ids.rows,
          "grouped_linear: the input must have a row for each pair, or for each row of expert ids");
  LinearArgs<T, Out> one_expert = args.linear;
  one_expert.x.rows = args.pairs();
  one_expert.panels.rows /= args.experts;
  one_expert.words.rows /= args.experts;
  check(one_expert, panel_width);
  require(all_below(args.expert_ids, args.experts), "grouped_linear: an expert id names no expert");
}

inline void check(const RouteArgs& args) {
  const Index top_k = args.expert_ids.cols;
  require(top_k > 0 && top_k <= args.logits.cols,
          "route: top k must be at least 1 and at most the number of experts");
  require(
      args.expert_ids.rows == args.logits.rows && has_shape(args.weights, args.logits.rows, top_k),
      "route: each row needs k expert ids and k weights");
}

inline void check(const ExpertSumArgs& args) {
  require(args.weights.rows == args.residual.rows &&
              has_shape(args.pairs, args.weights.rows * args.weights.cols, args.residual.cols),
          "sum_experts: the residual, the routing and the experts' results must match");
}

inline void check(const RoutingScaleArgs& args) {
  require(has_shape(args.weights, args.expert_ids.rows, args.expert_ids.cols),
          "scale_routing: each expert id needs a weight");
  require(args.expert_scales.rows == 1 && all_below(args.expert_ids, args.expert_scales.cols),
          "scale_routing: an expert has no scale");
}

inline void check(const ClearArgs&) {}

template <class In, class T>
void check(const CopyArgs<In, T>& args) {
  require(has_shape(args.out, args.x.rows, args.features.rows ? args.features.cols : args.x.cols),
          "copy: the output must have the input's rows and the chosen features");
  require(all_below(args.features, args.x.cols), "copy: a feature lies outside the input");
}

template <class T>
void check(const MultiplyArgs<T>& args) {
  require(has_shape(args.factors, args.x.rows, args.x.cols),
          "multiply: the factors must be shaped like the input");
}

inline void check(const AddNormArgs& args) {
  require(
      has_shape(args.residual, args.x.rows, args.x.cols) && has_shape(args.weight, 1, args.x.cols),
      "add_norm: the residual must be shaped like the input, and the weight as wide");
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
  require(args.gate.rows == 0 || has_shape(args.gate, args.x.rows, args.x.cols),
          "norm_heads: the gate must be shaped like the input");
}

template <class T>
void check(const SigmoidGateArgs<T>& args) {
  require(args.gate.rows ? has_shape(args.gate, args.x.rows, args.x.cols)
                         : args.x.rows == 0 || has_shape(args.row_gate, args.x.rows, 1),
          "sigmoid_gate: the gate must be shaped like the input, or have one value for each row");
}

template <class T>
void check(const RotaryArgs<T>& args) {
  require(args.cos.cols > 0 && 2 * args.cos.cols <= args.head_size &&
              args.x.cols % args.head_size == 0 && args.cos.rows == args.x.rows &&
              has_shape(args.sin, args.cos.rows, args.cos.cols),
          "rotary: cos and sin must hold at most half a head for each row");
}

template <class T>
void check(const Pages<T>& pages) {
  require(pages.head_size > 0 && pages.head_size <= kMaxHeadSize && pages.head_size % 2 == 0,
          "pages: the head size must be even and at most 512");
  require(pages.page_size > 0 && pages.page_size % kKeyGroup == 0,
          "pages: the page size must be a multiple of 16");
  require(pages.keys.rows > 0 && has_shape(pages.values, pages.keys.rows, pages.keys.cols) &&
              pages.keys.cols % (pages.page_size * pages.padded_head_size()) == 0,
          "pages: keys and values must hold the same whole pages");
}

template <class T, class Stored>
void check(const CacheWriteArgs<T, Stored>& args) {
  check(args.pages);
  const Index rows = args.slot_mapping.cols, width = args.pages.keys.rows * args.pages.head_size;
  require(args.slot_mapping.rows == 1 && has_shape(args.keys, rows, width) &&
              has_shape(args.values, rows, width),
          "write_cache: keys and values must have a row per slot and the cache's heads");
  require(all_below(args.slot_mapping, args.pages.slots()),
          "write_cache: a slot lies outside the cache");
}

template <class T, class Stored>
void check(const AttentionArgs<T, Stored>& args) {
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
    Index first = INT32_MAX, end = 0;
    for (Index row = starts[sequence]; row < starts[sequence + 1]; ++row) {
      const std::int32_t* range = args.key_ranges.row(row) + table % sets * 2;
      require(range[0] >= 0 && range[0] <= range[1], "attention: a key range is reversed");
      if (range[0] < range[1] && range[0] < first) first = range[0];
      if (range[1] > end) end = range[1];
    }
    const Index used = ceil_div(end, args.pages.page_size);
    require(used <= args.block_table.cols, "attention: a key range is longer than the page table");
    // The entries that a sliding window has passed are never read.
    for (Index i = first / args.pages.page_size; i < used; ++i) {
      const Index page = args.block_table.row(table)[i];
      require(page >= 0 && page < page_count, "attention: a page lies outside the cache");
    }
  }
}

// For a kernel that has `rows` rows, and keeps `floats` floats of each state.
inline void check(const States& states, Index rows, Index floats) {
  require(states.page_size > 0 && states.memory.rows > 0 && states.offset >= 0,
          "states: a block must hold some floats, and the offset must not be negative");
  const Index sequences = states.sequences();
  require(sequences >= 0 && states.query_start_loc.rows == 1 && states.sources.rows == sequences &&
              has_shape(states.targets, sequences, states.sources.cols),
          "states: each sequence needs a source and a target");
  const std::int32_t* starts = states.query_start_loc.data;
  require(starts[0] == 0 && starts[sequences] == rows, "states: sequences must cover the rows");
  const Index block_floats = states.memory.rows * states.page_size;
  const Index blocks = states.memory.cols / states.page_size;
  const Index first = states.offset / block_floats;
  const Index end = ceil_div(states.offset + floats, block_floats);
  require(end <= states.sources.cols, "states: the state is longer than its table of blocks");
  for (Index sequence = 0; sequence < sequences; ++sequence) {
    require(starts[sequence] <= starts[sequence + 1], "states: row starts must ascend");
    for (const std::int32_t* table : {states.sources.row(sequence), states.targets.row(sequence)}) {
      if (table[0] == kNoState) continue;
      for (Index i = first; i < end; ++i) {
        require(table[i] >= 0 && table[i] < blocks, "states: a block lies outside the cache");
      }
    }
  }
}

template <class T>
void check(const CausalConvArgs<T>& args) {
  require(args.weight.rows >= 2 && args.weight.rows <= kMaxConvWidth,
          "causal_conv1d: the width must be from 2 to 8");
  require(args.x.cols > 0 && args.weight.cols == args.x.cols &&
              has_shape(args.out, args.x.rows, args.x.cols),
          "causal_conv1d: input, output and weight must have the same channels");
  check(args.states, args.x.rows, (args.weight.rows - 1) * args.x.cols);
}

template <class T>
void check(const DeltaRuleArgs<T>& args) {
  const Index rows = args.values.rows, heads = args.value_heads(), key_size = args.key_head_size;
  require(key_size > 0 && key_size <= kMaxStateRows && key_size % 4 == 0,
          "gated_delta_rule: the key head size must be a multiple of 4 and at most 256");
  require(args.keys.rows == rows && args.keys.cols > 0 && args.keys.cols % key_size == 0 &&
              has_shape(args.queries, rows, args.keys.cols),
          "gated_delta_rule: queries and keys must hold the same whole heads for each row");
  require(heads > 0 && heads % args.key_heads() == 0 && args.values.cols > 0 &&
              args.values.cols % heads == 0 && has_shape(args.out, rows, args.values.cols),
          "gated_delta_rule: the value heads must be whole, and a multiple of the key heads");
  require(args.a.rows == rows && has_shape(args.b, rows, heads) &&
              has_shape(args.decay_rate, 1, heads) && has_shape(args.dt_bias, 1, heads),
          "gated_delta_rule: a, b and the weights must have a value for each value head");
  check(args.states, rows, key_size * args.values.cols);
}

}  // namespace tectum
