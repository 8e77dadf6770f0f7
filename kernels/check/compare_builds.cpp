// Compares each build with the portable one, which the Python tests compare with torch. It needs
// no Python, so it can run builds that this processor cannot: the Arm ones under an emulator, and
// the AVX-512 and AMX ones on software_avx512.h and software_amx.h.
#include <bit>
#include <cmath>
#include <cstdio>
#include <iterator>
#include <numeric>
#include <random>
#include <type_traits>

#include "../csrc/checks.h"
#include "../csrc/thread_pool.h"

namespace tectum {
namespace {

using Floats = std::vector<float>;

template <class T>
T narrow(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return {std::uint16_t(std::bit_cast<std::uint32_t>(value) >> 16)};
  }
}

float widen(float value) { return value; }
float widen(BFloat16 value) { return std::bit_cast<float>(std::uint32_t(value.bits) << 16); }

template <class T>
struct Owned {
  std::vector<T> values;
  Index cols;

  Owned(Index rows, Index cols) : values(rows * cols), cols(cols) {}
  Matrix<T> from(Index row = 0) {
    return {&values[row * cols], Index(values.size()) / cols - row, cols, cols};
  }
  Matrix<T> part(Index row, Index rows) { return {&values[row * cols], rows, cols, cols}; }
  Floats widened() const {
    Floats wide;
    for (const T value : values) wide.push_back(widen(value));
    return wide;
  }
};

template <class T>
Owned<T> random(Index rows, Index cols, unsigned seed, float spread = 1) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, spread);
  Owned<T> matrix(rows, cols);
  for (T& value : matrix.values) value = narrow<T>(normal(generator));
  return matrix;
}

// Each of these computes 15 rows, or those from `first` on in a batch without the earlier ones.
// Here each of the 15 stands for `scale` rows.
template <class T>
Floats linear(const Build& build, const Kernels<T>& kernels, Index first, WeightFormat format,
              Activation activation, Index scale) {
  constexpr Index kInputs = 320, kOutputs = 48, kDepth = 4 / sizeof(T);
  const Index rows = 15 * scale;
  const Index halves = is_gated(activation) ? 2 : 1, width = build.panel_width;
  const Index half = width / halves, count = ceil_div(kOutputs, half);
  const Index bits = format == WeightFormat::kInt4 ? 4 : 8, group = kInt8Line;
  const Index group_words = 1 + group * bits / 32,
              words_per_output = kInputs / kInt8Line * group_words;
  const bool looks_up = build.has_table_lookup && kDepth == 2;
  auto x = random<T>(rows, kInputs, 1);
  Owned<T> panels(count, kInputs * width);
  Owned<std::int32_t> words(count, words_per_output * width);
  for (Index output = 0; output < halves * kOutputs; ++output) {
    const Index panel = output % kOutputs / half,
                column = output / kOutputs * half + output % kOutputs % half;
    const auto weights = random<T>(1, kInputs, 2 + output, 0.1f);
    for (Index i = 0; i < kInputs; ++i) {
      panels.from().row(panel)[(i / kDepth * width + column) * kDepth + i % kDepth] =
          weights.values[i];
    }
    std::mt19937 generator(output);
    for (Index i = 0; i < words_per_output; ++i) {
      std::uint32_t word = generator() | 0x01010101;  // No byte is -128.
      if (format == WeightFormat::kInt8 && build.int8_offset) word ^= 0x80808080;
      if (i % group_words == 0)
        word = std::bit_cast<std::uint32_t>(0.25f / (1 << bits)) + output % 16;
      std::int32_t* line = words.from().row(panel) + i * width;
      if (format == WeightFormat::kFp8 && i % group_words) {
        auto* codes = reinterpret_cast<std::uint8_t*>(line);
        for (Index byte = 0; byte < 4; ++byte) {
          const Index paired = column / 4 * 16 + byte / 2 * 8 + column % 4 * 2 + byte % 2;
          // The mask keeps the values small, and leaves out NaN.
          codes[looks_up ? paired : byte * width + column] = word >> 8 * byte & 0xBF;
        }
      } else if (format == WeightFormat::kInt4 && i % group_words && looks_up) {
        line[column] = 0;
        for (Index feature = 0; feature < kLineFeatures; ++feature) {
          line[column] |= (word >> 4 * feature & 15) << (feature % 2 * 16 + feature / 2 * 4);
        }
      } else {
        line[column] = word;
      }
    }
  }
  Owned<float> out(rows, kOutputs);
  const Epilogue<float> epilogue = {{}, {}, out.from(first * scale), activation, false};
  // An output's scales are all alike, so its lines of 8-bit integers can also be one long group.
  const Index group_size = format == WeightFormat::kInt8 && scale > 1 ? kInputs : group;
  const LinearArgs<T, float> args = {
      x.from(first * scale), panels.from(), words.from(), format, group_size, epilogue};
  check(args, width);
  kernels.products(format).linear_to_float(args);
  return out.values;
}

template <class T>
Floats norms_and_rotary(const Kernels<T>& kernels, Index first) {
  auto x = random<float>(15, 84, 1), weight = random<float>(1, 84, 2),
       gain = random<float>(1, 42, 3);
  auto cos = random<float>(15, 21, 4, 0.3f), sin = random<float>(15, 21, 5, 0.3f);
  Owned<T> out(15, 84);
  kernels.norm({x.from(first), weight.from(), weight.from(), out.from(first), 1e-5f});
  kernels.norm_heads({out.from(first), {}, gain.from(), 1e-5f});
  kernels.rotary({out.from(first), cos.from(first), sin.from(first), 42});
  return out.widened();
}

template <class T>
Floats gates_and_partial_rotary(const Kernels<T>& kernels, Index first) {
  auto x = random<T>(15, 84, 1), gate = random<T>(15, 84, 2);
  auto gain = random<float>(1, 42, 3), row_gate = random<float>(15, 1, 4);
  auto cos = random<float>(15, 5, 5, 0.3f), sin = random<float>(15, 5, 6, 0.3f);
  kernels.norm_heads({x.from(first), gate.from(first), gain.from(), 1e-5f});
  kernels.sigmoid_gate({x.from(first), gate.from(first), {}});
  kernels.sigmoid_gate({x.from(first), {}, row_gate.from(first)});
  kernels.rotary({x.from(first), cos.from(first), sin.from(first), 42});
  return x.widened();
}

template <class T>
Floats experts(const Build& build, const Kernels<T>& kernels, Index first) {
  constexpr Index kRows = 15, kExperts = 19, kTopK = 3, kWidth = 40, kDepth = 4 / sizeof(T);
  const Index width = build.panel_width, count = ceil_div(kWidth, width);
  Owned<T> panels(kExperts * count, kWidth * width);
  auto weights = random<T>(kExperts * kWidth, kWidth, 1, 0.1f), x = random<T>(kRows, kWidth, 2);
  for (Index row = 0; row < kExperts * kWidth; ++row) {
    const Index expert = row / kWidth, output = row % kWidth;
    T* panel = panels.from().row(expert * count + output / width);
    for (Index i = 0; i < kWidth; ++i) {
      panel[(i / kDepth * width + output % width) * kDepth + i % kDepth] =
          weights.from().row(row)[i];
    }
  }
  auto logits = random<float>(kRows, kExperts, 3);
  Owned<std::int32_t> ids(kRows, kTopK);
  Owned<float> shares(kRows, kTopK), pairs(kRows * kTopK, kWidth), out(kRows, kWidth);
  build.route({logits.from(first), ids.from(first), shares.from(first), false});
  const Epilogue<float> epilogue = {{}, {}, pairs.from(first * kTopK), Activation::kNone, false};
  const GroupedLinearArgs<T, float> args = {
      {x.from(first), panels.from(), {}, WeightFormat::kPlain, 0, epilogue},
      ids.from(first),
      kExperts};
  check(args, width);
  kernels.plain.grouped_linear_to_float(args);
  build.sum_experts({pairs.from(first * kTopK), shares.from(first), out.from(first)});
  return out.values;
}

// Calls step(states, first row, rows) for the rows before `first`, and then for the others, which
// continue from the state that the first call left.
template <class Step>
void in_two_steps(Index first, const Step& step) {
  constexpr Index kPageSize = 400, kBlockPages = 2, kStateBlocks = 3;
  alignas(64) float memory[kBlockPages][2 * kStateBlocks * kPageSize];
  std::int32_t none[] = {kNoState, kNoState, kNoState}, earlier[] = {4, 0, 3}, later[] = {1, 5, 2};
  const auto run = [&](std::int32_t* source, std::int32_t* target, Index start, Index end) {
    std::int32_t starts[] = {0, std::int32_t(end - start)};
    const Index cols = std::size(memory[0]);
    step(States{{memory[0], kBlockPages, cols, cols},
                kPageSize,
                16,
                {starts, 1, 2, 2},
                {source, 1, kStateBlocks, kStateBlocks},
                {target, 1, kStateBlocks, kStateBlocks}},
         start, end - start);
  };
  run(none, earlier, 0, first);
  run(earlier, later, first, 15);
}

template <class T>
Floats convolution(const Kernels<T>& kernels, Index first) {
  auto x = random<T>(15, 530, 1);
  auto weight = random<float>(4, 530, 2, 0.5f);
  Owned<T> out(15, 530);
  in_two_steps(first, [&](const States& states, Index row, Index rows) {
    const CausalConvArgs<T> args = {x.part(row, rows), out.part(row, rows), weight.from(), states};
    check(args);
    kernels.causal_conv(args);
  });
  return out.widened();
}

template <class T>
Floats delta_rule(const Kernels<T>& kernels, Index first) {
  auto queries = random<T>(15, 2 * 12, 1), keys = random<T>(15, 2 * 12, 2);
  auto values = random<T>(15, 4 * 36, 3), a = random<T>(15, 4, 4), b = random<T>(15, 4, 5);
  auto dt_bias = random<float>(1, 4, 6);
  Owned<float> decay_rate(1, 4);
  decay_rate.values = {0.01f, 0.1f, 1, 10};
  Owned<T> out(15, 4 * 36);
  in_two_steps(first, [&](const States& states, Index row, Index rows) {
    const DeltaRuleArgs<T> args = {queries.part(row, rows),
                                   keys.part(row, rows),
                                   values.part(row, rows),
                                   a.part(row, rows),
                                   b.part(row, rows),
                                   out.part(row, rows),
                                   decay_rate.from(),
                                   dt_bias.from(),
                                   12,
                                   states};
    check(args);
    kernels.delta_rule(args);
  });
  return out.widened();
}

template <class T>
Floats attention(const Kernels<T>& kernels, Index first, bool int8_scores) {
  // Int8 scores centre the keys on as many as there are rows, up to 16. So both batches have more.
  const int scale = int8_scores ? 8 : 1, rows = 15 * scale;
  first *= scale;
  constexpr int kKeys = 555, kHead = 72, kPages = 35;
  auto queries = random<T>(rows, 3 * kHead, 1), keys = random<T>(kKeys, kHead, 2),
       values = random<T>(kKeys, kHead, 3);
  Owned<T> key_pages(1, kPages * 16 * 80), value_pages = key_pages, out(rows, 3 * kHead);
  Owned<std::int32_t> slot_mapping(1, kKeys), block_table(1, kPages), query_start_loc(1, 2),
      ranges(rows, 2);
  std::iota(block_table.values.rbegin(), block_table.values.rend(), 0);
  for (int key = 0; key < kKeys; ++key)
    slot_mapping.values[key] = block_table.values[key / 16] * 16 + key % 16;
  for (int row = 0; row < rows; ++row)
    ranges.values[2 * row + 1] = (int8_scores ? 100 : kKeys) * row / (rows - 1);
  query_start_loc.values[1] = rows - first;
  const Pages<T> pages = {key_pages.from(), value_pages.from(), 16, kHead};
  kernels.write_cache({keys.from(), values.from(), slot_mapping.from(), pages});
  const AttentionArgs<T> args = {
      queries.from(first), out.from(first),    pages, query_start_loc.from(),
      block_table.from(),  ranges.from(first), 0.12f};
  check(args);
  (int8_scores ? kernels.int8_attention : kernels.attention)(args);
  return out.widened();
}

// Close to the portable build, and with the same bits in a smaller batch.
template <class Compute>
bool agrees(const char* what, const Build& build, float tolerance, const Compute& compute) {
  const Floats ours = compute(build, 0), portable = compute(portable_build(), 0),
               fewer = compute(build, 13);
  bool holds = ours != Floats(ours.size());
  for (std::size_t i = 0; i < ours.size(); ++i) {
    holds &= std::abs(ours[i] - portable[i]) <= tolerance * (1 + std::abs(portable[i]));
    holds &= i < ours.size() / 15 * 13 || ours[i] == fewer[i];
  }
  if (!holds) std::printf("%s: %s differs, at a tolerance of %g\n", build.name, what, tolerance);
  return holds;
}

template <class T>
bool agrees(const Build& build, Kernels<T> Build::* typed, float tolerance) {
  bool holds = true;
  for (const bool int8_scores : {false, true}) {
    holds &= agrees("attention", build, tolerance, [&](const Build& b, Index first) {
      return attention(b.*typed, first, int8_scores);
    });
  }
  holds &= agrees("a norm or the rotary", build, tolerance,
                  [&](const Build& b, Index first) { return norms_and_rotary(b.*typed, first); });
  holds &= agrees(
      "a gate or the partial rotary", build, tolerance,
      [&](const Build& b, Index first) { return gates_and_partial_rotary(b.*typed, first); });
  holds &= agrees("the convolution", build, tolerance,
                  [&](const Build& b, Index first) { return convolution(b.*typed, first); });
  holds &= agrees("the delta rule", build, tolerance,
                  [&](const Build& b, Index first) { return delta_rule(b.*typed, first); });
  holds &= agrees("a mixture of experts", build, 2e-5f,
                  [&](const Build& b, Index first) { return experts(b, b.*typed, first); });
  for (int format = 0; format <= int(WeightFormat::kFp8); ++format) {
    for (int activation = 0; activation <= int(Activation::kGatedGeluTanh); ++activation) {
      holds &= agrees("linear", build, 2e-5f, [&](const Build& b, Index first) {
        return linear(b, b.*typed, first, WeightFormat(format), Activation(activation), 1);
      });
    }
    holds &= agrees("linear in several blocks", build, 2e-5f, [&](const Build& b, Index first) {
      return linear(b, b.*typed, first, WeightFormat(format), Activation::kNone, 13);
    });
  }
  return holds;
}

}  // namespace
}  // namespace tectum

int main() {
  using namespace tectum;
  set_thread_count(2);
  int failures = 0;
  for (const Build& build : supported_builds()) {
    const bool holds =
        agrees(build, &Build::float32, 2e-5f) && agrees(build, &Build::bfloat16, 0x1p-7f);
    std::printf("%s: %s\n", build.name, holds ? "passed" : "FAILED");
    failures += !holds;
  }
  return failures;
}
