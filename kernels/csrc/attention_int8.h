// Attention whose scores are products of 8-bit integers, for an int8 tower, as in SageAttention.
// Each head of a query or a key has one scale. The softmax and the values stay as they are.
#pragma once

#include "attention.h"
#include "panel_int8.h"

namespace tectum {
namespace {

// Takes the place of FloatScores. Each sequence must have a key for each of its queries.
template <class T>
class Int8Scores {
 public:
  // Keys often share a large offset, which would use up their 8 bits. The softmax ignores whatever
  // is taken from all of them alike, so the mean of the sequence's first few is.
  Int8Scores(const AttentionArgs<T>& args, Index sequence, Index kv_head)
      : head_size_(args.pages.head_size), steps_(ceil_div(head_size_, 4)) {
    const std::int32_t* starts = args.query_start_loc.data + sequence;
    const Index count = min(kKeyGroup, starts[1] - starts[0]);
    const T* group =
        find_key_block(args.pages, args.block_table.row(sequence), kv_head, 0, 1).keys[0];
    for (Index i = 0; i < head_size_; ++i) {
      float features[kKeyGroup], total = 0;
      for (Index key = 0; key < kKeyGroup; key += kLanes)
        store(features + key, load_feature(group, key, i));
      for (Index key = 0; key < count; ++key) total += features[key];
      centre_[i] = total / count;
    }
  }

  void set_query(Index index, const T* query) {
    const Index group_size = round_up(head_size_, kInt8Line);
    Int8Line::pack(query, head_size_, group_size, &memory_.queries[0][index], kTaskQueries);
  }

  void set_keys(const KeyBlock<T>& block) {
    for (Index key = 0; key < block.groups * kKeyGroup; key += kLanes)
      quantize_keys(block.keys[key / kKeyGroup], key % kKeyGroup, keys_at(key));
  }

  template <int Rows, int Vectors, class Block>
  [[gnu::noinline]] void compute(const Block&, Index query, Index first, bool,
                                 float* scores) const {
    const Int8Line* lines = &memory_.queries[0][query];
    Tile<Rows, Vectors, Ints> tile;
    tile.each([&](int r, int, Ints& sum) { sum = Ints{} + lines[r].compensation; });
    constexpr Index kLineSteps = kInt8Line / 4;
    for (Index step = 0; step < steps_; step += kLineSteps) {
      const std::int8_t* columns[Vectors];
      for (int v = 0; v < Vectors; ++v)
        columns[v] = reinterpret_cast<const std::int8_t*>(keys_at(first + v * kLanes) + 1 + step);
      tile.multiply(memory_.queries[step / kLineSteps][query].levels, sizeof(Int8Line), columns,
                    sizeof(Words), min(kLineSteps, steps_ - step));
    }
    Vec key_scales[Vectors];
    for (int v = 0; v < Vectors; ++v) key_scales[v] = (Vec)*keys_at(first + v * kLanes);
    float query_scale = 0;
    tile.each([&](int r, int v, Ints& sum) {
      if (v == 0) query_scale = lines[r].scale;
      store(scores + r * kKeyBlock + first + v * kLanes,
            __builtin_convertvector(sum, Vec) * key_scales[v] * query_scale);
    });
  }

 private:
  struct Memory {
    Int8Line queries[kMaxHeadSize / kInt8Line][kTaskQueries];
    // For each kLanes keys: their scales, and then a word of levels for each four features.
    Words keys[kKeyBlock / kLanes * (1 + kMaxHeadSize / 4)];
  };

  Words* keys_at(Index key) const { return memory_.keys + key / kLanes * (1 + steps_); }

  // One feature of kLanes keys of a group, from `key` on.
  static Vec load_feature(const T* group, Index key, Index feature) {
    const Index first = feature - feature % kDepth<T>;
    const Words word = read_lanes<Words>(group + first * kKeyGroup + key * kDepth<T>, kLanes);
    return kDepth<T> == 1 ? (Vec)word : widen_half(word, feature % 2);
  }

  void quantize_keys(const T* group, Index key, Words* to) const {
    Vec features[kMaxHeadSize], absmax = {};
#pragma GCC unroll 2
    for (Index i = 0; i < head_size_; ++i) {
      features[i] = load_feature(group, key, i) - centre_[i];
      absmax = larger_magnitude(absmax, features[i]);
    }
    for (Index i = head_size_; i < 4 * steps_; ++i) features[i] = Vec{};
    const Vec scale = int8_scale(absmax);
    *to++ = (Words)scale;
    for (Index i = 0; i < head_size_; i += 4) {
      Words word = {};
      for (int byte = 0; byte < 4; ++byte) {
        const Ints level = __builtin_convertvector(int8_level(features[i + byte], scale), Ints);
        word |= (Words)((level + kInt8Offset) & 0xFF) << 8 * byte;
      }
      *to++ = word;
    }
  }

  Memory& memory_ = thread_memory<Memory>();
  const Index head_size_, steps_;
  float centre_[kMaxHeadSize];
};

}  // namespace
}  // namespace tectum
