// Compares each build with the portable one, which the Python tests compare with torch. It needs
// no Python, so it can run builds that this processor cannot: the Arm ones under an emulator, and
// the AVX-512 ones on software_avx512.h.
#include <bit>
#include <cmath>
#include <cstdio>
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

// Each of these computes the rows from `first` on, and leaves the others zero.
template <class T>
Floats linear(const Build& build, const Kernels<T>& kernels, Index first, Index bits,
              Activation activation) {
  constexpr Index kRows = 15, kInputs = 128, kOutputs = 48, kDepth = 4 / sizeof(T);
  const Index halves = activation == Activation::kGatedSilu ? 2 : 1, width = build.panel_width;
  const Index half = width / halves, count = ceil_div(kOutputs, half),
              group = bits ? kInt8Group : 0;
  const Index group_words = 1 + group * bits / 32,
              words_per_output = kInputs / kInt8Group * group_words;
  auto x = random<T>(kRows, kInputs, 1);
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
      if (bits == 8 && build.int8_offset) word ^= 0x80808080;
      if (i % group_words == 0)
        word = std::bit_cast<std::uint32_t>(0.25f / (1 << bits)) + output % 16;
      words.from().row(panel)[i * width + column] = word;
    }
  }
  Owned<float> out(kRows, kOutputs);
  const LinearArgs<T, float> args = {
      x.from(first),   panels.from(), words.from(), bits, group, {}, {},
      out.from(first), activation,    false};
  check(args, width);
  kernels.linear_to_float(args);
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
Floats attention(const Kernels<T>& kernels, Index first) {
  constexpr int kRows = 15, kKeys = 555, kHead = 72, kPages = 35;
  auto queries = random<T>(kRows, 3 * kHead, 1), keys = random<T>(kKeys, kHead, 2),
       values = random<T>(kKeys, kHead, 3);
  Owned<T> key_pages(1, kPages * 16 * 80), value_pages = key_pages, out(kRows, 3 * kHead);
  Owned<std::int32_t> slot_mapping(1, kKeys), block_table(1, kPages), query_start_loc(1, 2),
      ranges(kRows, 2);
  std::iota(block_table.values.rbegin(), block_table.values.rend(), 0);
  for (int key = 0; key < kKeys; ++key)
    slot_mapping.values[key] = block_table.values[key / 16] * 16 + key % 16;
  for (int row = 0; row < kRows; ++row) ranges.values[2 * row + 1] = kKeys * row / (kRows - 1);
  query_start_loc.values[1] = kRows - first;
  const Pages<T> pages = {key_pages.from(), value_pages.from(), 16, kHead};
  kernels.write_cache({keys.from(), values.from(), slot_mapping.from(), pages});
  const AttentionArgs<T> args = {
      queries.from(first), out.from(first),    pages, query_start_loc.from(),
      block_table.from(),  ranges.from(first), 0.12f};
  check(args);
  kernels.attention(args);
  return out.widened();
}

// Close to the portable build, and with the same bits in a smaller batch.
template <class Compute>
bool agrees(const char* what, const Build& build, float tolerance, const Compute& compute) {
  const Floats ours = compute(build, 0), portable = compute(kPortableBuild, 0),
               fewer = compute(build, 10);
  bool holds = ours != Floats(ours.size());
  for (std::size_t i = 0; i < ours.size(); ++i) {
    holds &= std::abs(ours[i] - portable[i]) <= tolerance * (1 + std::abs(portable[i]));
    holds &= i < ours.size() / 15 * 10 || ours[i] == fewer[i];
  }
  if (!holds) std::printf("%s: %s differs, at a tolerance of %g\n", build.name, what, tolerance);
  return holds;
}

template <class T>
bool agrees(const Build& build, Kernels<T> Build::* typed, float tolerance) {
  bool holds = agrees("attention", build, tolerance,
                      [&](const Build& b, Index first) { return attention(b.*typed, first); });
  holds &= agrees("a norm or the rotary", build, tolerance,
                  [&](const Build& b, Index first) { return norms_and_rotary(b.*typed, first); });
  for (const Index bits : {0, 4, 8}) {
    for (int activation = 0; activation <= int(Activation::kGatedSilu); ++activation) {
      holds &= agrees("linear", build, 2e-5f, [&](const Build& b, Index first) {
        return linear(b, b.*typed, first, bits, Activation(activation));
      });
    }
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
