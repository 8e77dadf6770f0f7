// The operations that every instruction-set build provides, and their arguments.
#pragma once

#include <cstdint>
#include <vector>

namespace tectum {

using Index = std::int64_t;

struct BFloat16 {
  std::uint16_t bits;
};

// float8_e4m3fn: four bits of exponent and three of mantissa, with no infinity.
struct Fp8 {
  std::uint8_t bits;
};

// Keys are stored in groups of this many, so a page holds a whole number of groups.
inline constexpr Index kKeyGroup = 16;

constexpr Index ceil_div(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }

template <class T>
struct Matrix {
  T* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;

  T* row(Index index) const { return data + index * stride; }
};

enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kQuickGelu, kGatedSilu, kGatedGeluTanh };

constexpr bool is_gated(Activation activation) {
  return activation == Activation::kGatedSilu || activation == Activation::kGatedGeluTanh;
}

enum class WeightFormat { kPlain, kInt8, kInt4, kFp8 };

// A group of 4-bit or FP8 weights is made of lines of this many input features.
inline constexpr Index kLineFeatures = 8;
inline constexpr Index kMaxScaleGroup = 128;
// With 8-bit integers, x is rounded to 8 bits too, and both have a scale for each group. A group is
// made of lines of this many features. In the largest, a sum is still exact as a float.
inline constexpr Index kInt8Line = 64, kMaxInt8Group = 1024;

// out = activation(product + bias + addend), or out += that.
template <class Out>
struct Epilogue {
  Matrix<float> bias;    // A row per panel, or no rows.
  Matrix<float> addend;  // A row per row of x, with gate columns before up columns; or no rows.
  Matrix<Out> out;
  Activation activation;
  bool accumulate;
  // For each row of x, its row of `addend` and `out`. Null when that is the row of the same number.
  const std::int32_t* out_rows = nullptr;
};

// The GEMM x @ weight.T, with a fused epilogue.
template <class T, class Out>
struct LinearArgs {
  Matrix<T> x;
  // A row per panel of output columns: [x.cols / depth][panel width][depth], where depth values of
  // T fill 32 bits. A gated panel holds gate columns in its first half, up columns in its second.
  Matrix<T> panels;
  // Or quantized weights, a row per panel, group after group. A group starts with a header of a
  // float scale for each column. Then come its codes:
  //   kInt8  [kInt8Line / 4][panel width][4] bytes. A longer group is stored as several of these,
  //          each with the header. The last group is padded.
  //   kInt4  [lines][panel width] words, with the features in order from the lowest bits up. The
  //          zero point is in the low four bits of the scale. In bfloat16, a build with table
  //          lookups takes the features in the order 0, 2, 4, 6, 1, 3, 5, 7 instead.
  //   kFp8   [lines * kLineFeatures][panel width] bytes. A group with a NaN has NaN for its scale.
  //          In bfloat16, a build with table lookups takes each four features of four columns as
  //          16 bytes instead: [2 pairs of features][4 columns][2 features].
  // The last group of kInt4 or kFp8 has only as many lines as it needs.
  Matrix<std::int32_t> words;
  WeightFormat format;
  Index group_size;  // 0 for kPlain.
  Epilogue<Out> epilogue;

  Index panel_count() const { return format == WeightFormat::kPlain ? panels.rows : words.rows; }
};

// The grouped GEMM of a mixture of experts: a linear layer for each pair of a row and one of its
// experts.
template <class T, class Out>
struct GroupedLinearArgs {
  // Its weights are the panels of one expert after those of another. `addend` and `out` have a row
  // for each pair, and x has one for each pair or else for each row.
  LinearArgs<T, Out> linear;
  Matrix<std::int32_t> expert_ids;  // [rows][top k]
  Index experts;

  Index pairs() const { return expert_ids.rows * expert_ids.cols; }
};

// The top k of each row's softmax, likeliest first: vLLM's topk_softmax.
struct RouteArgs {
  Matrix<float> logits;
  Matrix<std::int32_t> expert_ids;
  Matrix<float> weights;
  bool renormalize;
};

// Adds to each row of `residual` the weighted sum of its rows of `pairs`, like vLLM's moe_sum.
struct ExpertSumArgs {
  Matrix<float> pairs, weights, residual;
};

// Multiplies each weight of a routing by its expert's scale, in place.
struct RoutingScaleArgs {
  Matrix<std::int32_t> expert_ids;
  Matrix<float> weights, expert_scales;
};

struct ClearArgs {
  Matrix<float> out;
};

// Copies x, or the columns of it that `features` lists if that has a row.
template <class In, class T>
struct CopyArgs {
  Matrix<In> x;
  Matrix<std::int32_t> features;
  Matrix<T> out;
};

// x *= factors, in place.
template <class T>
struct MultiplyArgs {
  Matrix<T> x;
  Matrix<float> factors;
};

// residual = (residual + RMSNorm(x)) * scale, in place.
struct AddNormArgs {
  Matrix<float> residual, x, weight;
  float epsilon, scale;
};

// LayerNorm when `bias` has a row, else RMSNorm.
template <class T>
struct NormArgs {
  Matrix<float> x, weight, bias;
  Matrix<T> out;
  float epsilon;
};

// RMSNorm of each head of x, in place, times silu(gate) if that has rows.
template <class T>
struct HeadNormArgs {
  Matrix<T> x, gate;
  Matrix<float> weight;
  float epsilon;
};

// The rotary embedding (RoPE), in NeoX style. Rotates each head of x in place, pairing dimension i
// with i + cos.cols. Dimensions from 2 * cos.cols on are left as they are.
template <class T>
struct RotaryArgs {
  Matrix<T> x;
  Matrix<float> cos, sin;
  Index head_size;
};

// x *= sigmoid(gate), in place. One of the two gates has rows.
template <class T>
struct SigmoidGateArgs {
  Matrix<T> x, gate;
  Matrix<float> row_gate;  // One value for a whole row.
};

// One layer of the KV cache, with a row per head. With the head size padded to a multiple of
// kKeyGroup, a group of keys is [head size / depth][kKeyGroup][depth], and a group of values is
// [kKeyGroup / depth][head size][depth]: the forms in which the two products read them.
// The depth is 2 for bfloat16, and otherwise 1. The heads' rows may overlap.
template <class T>
struct Pages {
  Matrix<T> keys, values;
  Index page_size;
  Index head_size;

  Index padded_head_size() const { return round_up(head_size, kKeyGroup); }
  Index group_elements() const { return kKeyGroup * padded_head_size(); }
  Index slots() const { return keys.cols / padded_head_size(); }
};

template <class T, class Stored = T>
struct CacheWriteArgs {
  Matrix<T> keys, values;
  Matrix<std::int32_t> slot_mapping;  // One row. A sequence's slots ascend within each page.
  Pages<Stored> pages;
};

template <class T, class Stored = T>
struct AttentionArgs {
  Matrix<T> queries, out;
  Pages<Stored> pages;
  // One row: where each sequence's queries begin, then their total. flash-attn's cu_seqlens_q.
  Matrix<std::int32_t> query_start_loc;
  Matrix<std::int32_t> block_table;  // A row per sequence and set of keys.
  Matrix<std::int32_t> key_ranges;   // For each query row, [first, end) in each set.
  float scale;

  Index key_sets() const { return key_ranges.cols / 2; }
  Index sequences() const { return query_start_loc.cols - 1; }
};

inline constexpr std::int32_t kNoState = -1;

// One kernel's part of the recurrent states of a step's sequences. tectum_kernels/recurrent.py
// describes how a state lies in the cache's blocks, as StatePages and StateBatch.
struct States {
  Matrix<float> memory;  // [pages of a block][blocks * page size]
  Index page_size, offset;
  Matrix<std::int32_t> query_start_loc;   // As in AttentionArgs.
  Matrix<std::int32_t> sources, targets;  // For each sequence, the blocks of its state or kNoState.

  Index sequences() const { return query_start_loc.cols - 1; }
};

// The depthwise causal convolution, and then SiLU. Its state is [weight.rows - 1][channels].
template <class T>
struct CausalConvArgs {
  Matrix<T> x, out;
  Matrix<float> weight;  // [width][channels]. The last row is for the current token.
  States states;
};

// Gated DeltaNet's recurrence. A head's state is [key_head_size][value head size], and is stored as
// tiles of kStateColumns columns, each row after row. The last tile may be narrower.
template <class T>
struct DeltaRuleArgs {
  Matrix<T> queries, keys, values, a, b, out;
  Matrix<float> decay_rate, dt_bias;
  Index key_head_size;
  States states;

  Index key_heads() const { return keys.cols / key_head_size; }
  Index value_heads() const { return a.cols; }
  Index value_head_size() const { return values.cols / value_heads(); }
};

inline constexpr Index kStateColumns = 16;
inline constexpr Index kMaxStateRows = 256;
inline constexpr Index kMaxConvWidth = 8;

// The linear layers for one format of weights.
template <class T>
struct Products {
  void (*linear)(const LinearArgs<T, T>&);
  void (*linear_to_float)(const LinearArgs<T, float>&);
  void (*grouped_linear)(const GroupedLinearArgs<T, T>&);
  void (*grouped_linear_to_float)(const GroupedLinearArgs<T, float>&);
};

template <class T>
struct Kernels {
  Products<T> plain, int8, int4, fp8;
  void (*norm)(const NormArgs<T>&);
  void (*norm_heads)(const HeadNormArgs<T>&);
  void (*rotary)(const RotaryArgs<T>&);
  void (*write_cache)(const CacheWriteArgs<T>&);
  void (*attention)(const AttentionArgs<T>&);
  void (*int8_attention)(const AttentionArgs<T>&);
  void (*sigmoid_gate)(const SigmoidGateArgs<T>&);
  void (*causal_conv)(const CausalConvArgs<T>&);
  void (*delta_rule)(const DeltaRuleArgs<T>&);
  void (*write_fp8_cache)(const CacheWriteArgs<T, Fp8>&);
  void (*fp8_attention)(const AttentionArgs<T, Fp8>&);
  void (*copy)(const CopyArgs<T, T>&);
  void (*copy_from_float)(const CopyArgs<float, T>&);
  void (*multiply)(const MultiplyArgs<T>&);

  const Products<T>& products(WeightFormat format) const {
    if (format == WeightFormat::kPlain) return plain;
    if (format == WeightFormat::kInt8) return int8;
    return format == WeightFormat::kInt4 ? int4 : fp8;
  }
};

// All the kernels, compiled for one instruction set.
struct Build {
  const char* name;
  Index panel_width;
  int int8_offset;  // Added to each 8-bit weight, where the dot product wants it unsigned.
  bool has_table_lookup;
  Kernels<float> float32;
  Kernels<BFloat16> bfloat16;
  void (*route)(const RouteArgs&);
  void (*sum_experts)(const ExpertSumArgs&);
  void (*scale_routing)(const RoutingScaleArgs&);
  void (*add_norm)(const AddNormArgs&);
  void (*clear)(const ClearArgs&);
};

inline constexpr Index kMaxHeadSize = 512;

// Each is defined in its isa_*.cpp, and CMakeLists.txt compiles those of the target architecture.
// Even calling one takes a processor that has its instructions.
Build portable_build();
Build avx2_build();
Build avx2_vnni_build();
Build avx512_build();
Build avx512_vnni_build();
Build avx512_bf16_build();
Build amx_build();
Build neon_build();
Build neon_dotprod_build();
Build neon_bf16_build();

// The builds that this processor can run. The first is the one to use, unless told otherwise.
std::vector<Build> supported_builds();

}  // namespace tectum
