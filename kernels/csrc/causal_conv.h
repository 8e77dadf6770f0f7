// The short convolution of a recurrent layer, like causal_conv1d_fn and causal_conv1d_update in
// one.
//
// The state keeps a sequence's last inputs exactly, so a row has the same bits in any chunking.
#pragma once

#include "state_pages.h"
#include "thread_pool.h"

namespace tectum {
namespace {

constexpr Index kTaskChannels = 512;

// All the rows of one sequence, for the channels from `first` on.
template <class T>
void convolve(const CausalConvArgs<T>& args, Index sequence, Index first) {
  const Index width = args.weight.rows, channels = min(kTaskChannels, args.x.cols - first);
  const Index first_row = args.states.query_start_loc.data[sequence];
  const Index rows = args.states.query_start_loc.data[sequence + 1] - first_row;
  const auto state_row = [&](Index i) {
    return StatePart(args.states, sequence, i * args.x.cols + first, channels);
  };
  // The inputs are numbered from the oldest in the state, and input i is in ring[i % width].
  alignas(64) float ring[kMaxConvWidth][kTaskChannels];
  for (Index i = 0; i < width - 1; ++i) state_row(i).read(ring[i]);

  for (Index row = 0; row < rows; ++row) {
    float* window[kMaxConvWidth];
    for (Index tap = 0; tap < width; ++tap) window[tap] = ring[(row + tap) % width];
    const T* x = args.x.row(first_row + row) + first;
    T* out = args.out.row(first_row + row) + first;
    for (Index i = 0; i < channels; i += kLanes) {
      const Index count = channels - i;
      store(window[width - 1] + i, load(x + i, count));
      Vec sum = {};
      for (Index tap = 0; tap < width; ++tap) {
        const Vec weight = load(args.weight.row(tap) + first + i, count);
        sum = multiply_add(load(window[tap] + i, count), weight, sum);
      }
      store(out + i, times_sigmoid<T>(sum, sum), count);
    }
  }
  for (Index i = 0; i < width - 1; ++i) state_row(i).write(ring[(rows + i) % width]);
}

template <class T>
void causal_conv(const CausalConvArgs<T>& args) {
  const Index parts = ceil_div(args.x.cols, kTaskChannels);
  parallel_for(args.states.sequences() * parts,
               [&](Index task) { convolve(args, task / parts, task % parts * kTaskChannels); });
}

}  // namespace
}  // namespace tectum
