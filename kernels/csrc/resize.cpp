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
constexpr size_t kLanes = 16;  // The lines that are filtered across at once.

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

// A register of each instruction set. With a wider vector than it has, GCC falls back on scalars.
using Sums4 = int32_t __attribute__((vector_size(16)));
using Sums8 = int32_t __attribute__((vector_size(32)));
using Sums16 = int32_t __attribute__((vector_size(64)));

// As many pixels of one output as `Sum` has numbers. `input(n)` is where those of input n begin.
template <typename Sum, typename Input>
void weighted_sum(const int32_t* row, Input input, Pixel* target) {
  Sum sums[3] = {}, pixels;
  for (int32_t tap = 0; tap < row[1]; ++tap) {
    std::memcpy(&pixels, input(size_t(row[0] + tap)), sizeof(Sum));
    for (int colour = 0; colour < 3; ++colour) {
      sums[colour] += row[2 + tap] * (pixels >> 8 * colour & 255);
    }
  }
  pixels = Sum{};
  for (int colour = 0; colour < 3; ++colour) {
    Sum level = (sums[colour] + (1 << (kWeightBits - 1))) >> kWeightBits;
    level = level < 0 ? 0 : level;
    level = level > 255 ? 255 : level;
    pixels |= level << 8 * colour;
  }
  std::memcpy(target, &pixels, sizeof(Sum));
}

// One line. `line(y)` is where input line y begins.
template <typename Sums, typename Line>
void filter_down(const int32_t* row, Line line, size_t width, Pixel* target) {
  size_t x = 0;
  const auto input = [&](size_t y) { return line(y) + x; };
  constexpr size_t step = sizeof(Sums) / sizeof(Pixel);
  for (; x + step <= width; x += step) weighted_sum<Sums>(row, input, target + x);
  for (; x < width; ++x) weighted_sum<int32_t>(row, input, target + x);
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
template <typename Sums>
void filter_across(const Resize& resize, const Pixel* lines, size_t count, Pixel* columns,
                   Pixel* target) {
  transpose(lines, resize.source_width, resize.source_width, count, columns, kLanes);
  for (size_t left = 0; left < resize.width; left += kLanes) {
    const size_t outputs = std::min(kLanes, resize.width - left);
    Pixel sums[kLanes * kLanes];
    for (size_t x = 0; x < outputs; ++x) {
      for (size_t lane = 0; lane < kLanes; lane += sizeof(Sums) / sizeof(Pixel)) {
        const auto column = [=](size_t input) { return columns + input * kLanes + lane; };
        weighted_sum<Sums>(resize.across.row(left + x), column, sums + x * kLanes + lane);
      }
    }
    transpose(sums, kLanes, kLanes, outputs, target + left, resize.width);
  }
}

// Writes lines of the result, with three bytes for a pixel.
void write_lines(const Resize& resize, size_t top, const Pixel* lines, size_t count) {
  uint8_t* __restrict target = resize.target + 3 * top * resize.width;
  const size_t pixels = count * resize.width;
  size_t x = 0;
  for (; x + 6 <= pixels; x += 4) {  // Later pixels overwrite the last four of the sixteen bytes.
    uint8_t __attribute__((vector_size(16))) b;
    std::memcpy(&b, lines + x, 16);
    b = decltype(b){b[0],  b[1],  b[2],  b[4],  b[5], b[6], b[8],  b[9],
                    b[10], b[12], b[13], b[14], b[3], b[7], b[11], b[15]};
    std::memcpy(target + 3 * x, &b, 16);
  }
  for (; x < pixels; ++x) std::memcpy(target + 3 * x, lines + x, 3);
}

// Either pass may be absent.
template <typename Sums>
void down_then_across(const Resize& resize) {
  const size_t width = resize.source_width;
  const auto source_line = [&](size_t y) { return resize.source + y * width; };
  std::vector<Pixel> columns(kLanes * width), after_down(kLanes * width);
  std::vector<Pixel> after_across(kLanes * resize.width);
  for (size_t top = 0; top < resize.height; top += kLanes) {
    const size_t count = std::min(kLanes, resize.height - top);
    const Pixel* lines = resize.down.table ? after_down.data() : source_line(top);
    for (size_t y = 0; resize.down.table && y < count; ++y) {
      filter_down<Sums>(resize.down.row(top + y), source_line, width, &after_down[y * width]);
    }
    if (resize.across.table) {
      filter_across<Sums>(resize, lines, count, columns.data(), after_across.data());
      lines = after_across.data();
    }
    write_lines(resize, top, lines, count);
  }
}

template <typename Sums>
void across_then_down(const Resize& resize) {
  const size_t width = resize.width;
  // A ring of the latest lines that were filtered across. Its size is a power of two.
  const size_t ring_lines = std::bit_ceil(resize.down.most_taps + kLanes);
  std::vector<Pixel> ring(ring_lines * width), after_down(width);
  std::vector<Pixel> columns(kLanes * resize.source_width);
  const auto line = [=, lines = ring.data()](size_t y) {
    return lines + (y & (ring_lines - 1)) * width;
  };
  size_t filtered = resize.down.row(0)[0] / kLanes * kLanes;
  for (size_t y = 0; y < resize.height; ++y) {
    const int32_t* row = resize.down.row(y);
    for (; filtered < size_t(row[0] + row[1]); filtered += kLanes) {
      filter_across<Sums>(resize, resize.source + filtered * resize.source_width,
                          std::min(kLanes, resize.source_height - filtered), columns.data(),
                          line(filtered));
    }
    filter_down<Sums>(row, line, width, after_down.data());
    write_lines(resize, y, after_down.data(), 1);
  }
}

template <typename Sums>
void run(const Resize& resize) {
  const bool has_both = resize.across.table && resize.down.table;
  if (has_both && !resize.down_first) return across_then_down<Sums>(resize);
  down_then_across<Sums>(resize);
}

#if defined(__x86_64__)
// Everything that it calls is inlined, and so is compiled for the instruction set too.
[[gnu::target("avx2"), gnu::flatten]] void run_avx2(const Resize& resize) { run<Sums8>(resize); }
[[gnu::target("avx512f,avx512bw,avx512vl"), gnu::flatten]] void run_avx512(const Resize& resize) {
  run<Sums16>(resize);
}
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

// The target may be a band of the result, from line `top` on. `down` then has only the band's rows.
void resize_into(Array<uint8_t, -1, -1, 3> target, nb::capsule source, size_t source_width,
                 size_t source_height, FilterTable across, FilterTable down, bool down_first,
                 size_t top) {
  if (!target.size()) throw nb::value_error("the target is empty");
  const Pixel* pixels = checked_pixels(source, source_width * source_height);
  if (!down && top < source_height) {  // The band's lines are then the source's own.
    pixels += top * source_width;
    source_height = std::min(source_height - top, target.shape(0));
  }
  const Resize resize{pixels,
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
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return run_avx512(resize);
  }
  if (__builtin_cpu_supports("avx2")) return run_avx2(resize);
#endif
  run<Sums4>(resize);
}

}  // namespace

NB_MODULE(_resize, module) {
  using namespace nb::literals;
  module.attr("WEIGHT_BITS") = kWeightBits;
  // A converted target would be a copy, and the result would be lost.
  module.def("resize_into", resize_into, "target"_a.noconvert(), "source"_a, "source_width"_a,
             "source_height"_a, "across"_a.none(), "down"_a.none(), "down_first"_a, "top"_a = 0);
}
