// The sums of an 8-bit image resize, as a module of its own, since the gateway imports no torch.
// The arithmetic is in integers, so every instruction set gives the same bytes.
//
// Sixteen lines at a time go through both passes, so nothing between them leaves the cache.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

namespace nb = nanobind;

namespace {

constexpr int kWeightBits = 22;
constexpr size_t kLanes = 16;  // The pixels that are summed at once.

using Pixel = uint32_t;  // As Pillow holds it: red, green and blue, and a byte that is not used.
static_assert(std::endian::native == std::endian::little);

template <typename T, int... Shape>
using Array = nb::ndarray<T, nb::shape<Shape...>, nb::c_contig, nb::device::cpu>;
// A row for each output: its first input, the number of inputs, and then their weights.
using FilterTable = std::optional<Array<const int32_t, -1, -1>>;

// The start of an array in Arrow's C data interface, by which Pillow lends an image's memory.
struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const void** buffers;
  ArrowArray** children;
};

struct Filter {
  const int32_t* table = nullptr;  // None if this side keeps its length.
  size_t most_taps = 0;

  const int32_t* row(size_t output) const { return table + output * (2 + most_taps); }
};

struct Resize {
  const Pixel* source;
  size_t source_width, source_height;
  uint8_t* target;  // Three bytes a pixel.
  size_t width, height;
  Filter across, down;
  bool down_first;
};

Pixel to_byte(int32_t sum) { return std::min(std::max(sum >> kWeightBits, 0), 255); }

// `Lanes` pixels of one output. `input(n)` is where those of input n begin.
template <size_t Lanes, typename Input>
void weighted_sum(const int32_t* row, Input input, Pixel* __restrict target) {
  int32_t red[Lanes], green[Lanes], blue[Lanes];
  for (size_t lane = 0; lane < Lanes; ++lane) {
    red[lane] = green[lane] = blue[lane] = 1 << (kWeightBits - 1);
  }
  for (int32_t tap = 0; tap < row[1]; ++tap) {
    const Pixel* pixels = input(size_t(row[0] + tap));
    const int32_t weight = row[2 + tap];
#pragma GCC unroll 2  // Unrolled in full, the loop would not be vectorized.
    for (size_t lane = 0; lane < Lanes; ++lane) {
      red[lane] += weight * int32_t(pixels[lane] & 255);
      green[lane] += weight * int32_t(pixels[lane] >> 8 & 255);
      blue[lane] += weight * int32_t(pixels[lane] >> 16 & 255);
    }
  }
#pragma GCC unroll 2
  for (size_t lane = 0; lane < Lanes; ++lane) {
    target[lane] = to_byte(red[lane]) | to_byte(green[lane]) << 8 | to_byte(blue[lane]) << 16;
  }
}

// One line. `line(y)` is where input line y begins.
template <typename Line>
void filter_down(const int32_t* row, Line line, size_t width, Pixel* target) {
  size_t x = 0;
  const auto input = [&](size_t y) { return line(y) + x; };
  for (; x + kLanes <= width; x += kLanes) weighted_sum<kLanes>(row, input, target + x);
  for (; x < width; ++x) weighted_sum<1>(row, input, target + x);
}

// Swaps the lines and the columns of four by four pixels.
void transpose_block(const Pixel* source, size_t source_stride, Pixel* target,
                     size_t target_stride) {
  using Four = Pixel __attribute__((vector_size(4 * sizeof(Pixel))));
  Four lines[4];
  for (size_t y = 0; y < 4; ++y) std::memcpy(&lines[y], source + y * source_stride, sizeof(Four));
  for (int round = 0; round < 2; ++round) {  // Each interleaves the lines that are two apart.
    const Four a = lines[0], b = lines[1], c = lines[2], d = lines[3];
    lines[0] = Four{a[0], c[0], a[1], c[1]};
    lines[1] = Four{a[2], c[2], a[3], c[3]};
    lines[2] = Four{b[0], d[0], b[1], d[1]};
    lines[3] = Four{b[2], d[2], b[3], d[3]};
  }
  for (size_t y = 0; y < 4; ++y) std::memcpy(target + y * target_stride, &lines[y], sizeof(Four));
}

void transpose(const Pixel* source, size_t source_stride, size_t width, size_t height,
               Pixel* target, size_t target_stride) {
  size_t x = 0;
  for (; height % 4 == 0 && x + 4 <= width; x += 4) {
    for (size_t y = 0; y < height; y += 4) {
      transpose_block(source + y * source_stride + x, source_stride, target + x * target_stride + y,
                      target_stride);
    }
  }
  for (; x < width; ++x) {
    for (size_t y = 0; y < height; ++y)
      target[x * target_stride + y] = source[y * source_stride + x];
  }
}

// Up to kLanes lines. They are turned on their side in `columns`, so that a column fills the lanes.
// The target has room for kLanes lines.
void filter_across(const Resize& resize, const Pixel* lines, size_t count, Pixel* columns,
                   Pixel* target) {
  transpose(lines, resize.source_width, resize.source_width, count, columns, kLanes);
  const auto column = [=](size_t x) { return columns + x * kLanes; };
  for (size_t left = 0; left < resize.width; left += kLanes) {
    const size_t outputs = std::min(kLanes, resize.width - left);
    Pixel sums[kLanes * kLanes];
    for (size_t x = 0; x < outputs; ++x) {
      weighted_sum<kLanes>(resize.across.row(left + x), column, sums + x * kLanes);
    }
    transpose(sums, kLanes, kLanes, outputs, target + left, resize.width);
  }
}

// Writes lines of the result, with three bytes for a pixel.
void write_lines(const Resize& resize, size_t top, const Pixel* lines, size_t count) {
  uint8_t* __restrict target = resize.target + 3 * top * resize.width;
  const size_t last = count * resize.width - 1;
  // The next pixel overwrites the fourth byte.
  for (size_t x = 0; x < last; ++x) std::memcpy(target + 3 * x, lines + x, 4);
  std::memcpy(target + 3 * last, lines + last, 3);
}

// Either pass may be absent.
void down_then_across(const Resize& resize) {
  const size_t width = resize.source_width;
  const auto source_line = [&](size_t y) { return resize.source + y * width; };
  std::vector<Pixel> columns(kLanes * width), after_down(kLanes * width);
  std::vector<Pixel> after_across(kLanes * resize.width);
  for (size_t top = 0; top < resize.height; top += kLanes) {
    const size_t count = std::min(kLanes, resize.height - top);
    const Pixel* lines = resize.down.table ? after_down.data() : source_line(top);
    for (size_t y = 0; resize.down.table && y < count; ++y) {
      filter_down(resize.down.row(top + y), source_line, width, &after_down[y * width]);
    }
    if (resize.across.table) {
      filter_across(resize, lines, count, columns.data(), after_across.data());
      lines = after_across.data();
    }
    write_lines(resize, top, lines, count);
  }
}

void across_then_down(const Resize& resize) {
  const size_t width = resize.width;
  // A ring of the latest lines that were filtered across. Its size is a power of two.
  const size_t ring_lines = std::bit_ceil(resize.down.most_taps + kLanes);
  std::vector<Pixel> ring(ring_lines * width), after_down(width);
  std::vector<Pixel> columns(kLanes * resize.source_width);
  const auto line = [=, lines = ring.data()](size_t y) {
    return lines + (y & (ring_lines - 1)) * width;
  };
  size_t filtered = 0;
  for (size_t y = 0; y < resize.height; ++y) {
    const int32_t* row = resize.down.row(y);
    for (; filtered < size_t(row[0] + row[1]); filtered += kLanes) {
      filter_across(resize, resize.source + filtered * resize.source_width,
                    std::min(kLanes, resize.source_height - filtered), columns.data(),
                    line(filtered));
    }
    filter_down(row, line, width, after_down.data());
    write_lines(resize, y, after_down.data(), 1);
  }
}

void run(const Resize& resize) {
  const bool has_both = resize.across.table && resize.down.table;
  if (has_both && !resize.down_first) return across_then_down(resize);
  down_then_across(resize);
}

#if defined(__x86_64__)
// Everything that it calls is inlined, and so is compiled for AVX2 too.
[[gnu::target("avx2"), gnu::flatten]] void run_avx2(const Resize& resize) { run(resize); }
#endif

Filter checked_filter(const FilterTable& table, size_t inputs, size_t outputs) {
  if (!table && inputs == outputs) return {};
  if (!table || table->shape(0) != outputs || table->shape(1) < 2) {
    throw nb::value_error("a filter must have a row for each output");
  }
  const Filter filter{table->data(), table->shape(1) - 2};
  for (size_t output = 0; output < outputs; ++output) {
    const int64_t first = filter.row(output)[0], taps = filter.row(output)[1];
    if (first < 0 || taps < 0 || size_t(taps) > filter.most_taps || size_t(first + taps) > inputs) {
      throw nb::value_error("a filter reads outside the image");
    }
  }
  return filter;
}

const Pixel* checked_pixels(const nb::capsule& source, size_t pixels) {
  const auto* image = static_cast<ArrowArray*>(PyCapsule_GetPointer(source.ptr(), "arrow_array"));
  if (!image) throw nb::python_error();
  const ArrowArray* bytes = image->n_children == 1 ? image->children[0] : nullptr;
  if (!pixels || !bytes || bytes->n_buffers != 2 || bytes->offset ||
      size_t(bytes->length) != 4 * pixels) {
    throw nb::value_error("the source is not so many pixels of four bytes");
  }
  return static_cast<const Pixel*>(bytes->buffers[1]);
}

void resize_into(Array<uint8_t, -1, -1, 3> target, nb::capsule source, size_t source_width,
                 size_t source_height, FilterTable across, FilterTable down, bool down_first) {
  if (!target.size()) throw nb::value_error("the target is empty");
  const Resize resize{checked_pixels(source, source_width * source_height),
                      source_width,
                      source_height,
                      target.data(),
                      target.shape(1),
                      target.shape(0),
                      checked_filter(across, source_width, target.shape(1)),
                      checked_filter(down, source_height, target.shape(0)),
                      down_first};
  nb::gil_scoped_release released;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return run_avx2(resize);
#endif
  run(resize);
}

}  // namespace

NB_MODULE(_resize, module) {
  using namespace nb::literals;
  module.attr("WEIGHT_BITS") = kWeightBits;
  // A converted target would be a copy, and the result would be lost.
  module.def("resize_into", resize_into, "target"_a.noconvert(), "source"_a, "source_width"_a,
             "source_height"_a, "across"_a.none(), "down"_a.none(), "down_first"_a);
}
