// The AMX intrinsics that the kernels use, in plain C++, after Intel's description of each
// instruction. Like the processor, it ends the program at a use of registers that is not allowed.
#pragma once

#include "software_avx512.h"

namespace software_amx {

struct Register {
  int rows = 0, row_bytes = 0;  // Both are 0 until it is configured.
  std::uint8_t bytes[16][64];

  template <class T>
  T get(int row, int index) const {
    T value;
    std::memcpy(&value, bytes[row] + index * sizeof(T), sizeof(T));
    return value;
  }

  template <class T>
  void set(int row, int index, T value) {
    std::memcpy(bytes[row] + index * sizeof(T), &value, sizeof(T));
  }
};

inline thread_local Register registers[8];

inline Register& configured(int number) {
  if (registers[number].rows == 0) std::abort();
  return registers[number];
}

inline void _tile_loadconfig(const void* config) {
  const auto* bytes = static_cast<const std::uint8_t*>(config);
  if (bytes[0] != 1) std::abort();  // The only palette.
  for (int i = 0; i < 8; ++i) {
    registers[i] = {bytes[48 + i], bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, {}};
    if (registers[i].rows > 16 || registers[i].row_bytes > 64) std::abort();
  }
}

inline void _tile_release() { std::fill_n(registers, 8, Register{}); }

inline void _tile_zero(int number) { std::memset(configured(number).bytes, 0, 16 * 64); }

inline void _tile_loadd(int number, const void* from, long stride) {
  Register& tile = configured(number);
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(tile.bytes[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
}

inline void _tile_stored(int number, void* to, long stride) {
  const Register& tile = configured(number);
  for (int row = 0; row < tile.rows; ++row)
    std::memcpy(static_cast<char*>(to) + row * stride, tile.bytes[row], tile.row_bytes);
}

// Calls add(sums, a, b, m, n) for each place of the sums.
template <class Add>
void for_each_sum(int sums, int left, int right, const Add& add) {
  Register &c = configured(sums), &a = configured(left), &b = configured(right);
  if (sums == left || sums == right || left == right) std::abort();
  if (c.rows != a.rows || c.row_bytes != b.row_bytes || a.row_bytes != 4 * b.rows) std::abort();
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes / 4; ++n) add(c, a, b, m, n);
  }
}

// The first and the second products of the pairs are summed apart, and then added to the result.
inline void _tile_dpbf16ps(int sums, int left, int right) {
  for_each_sum(sums, left, right, [](Register& c, Register& a, Register& b, int m, int n) {
    float halves[2] = {};
    for (int k = 0; k < 2 * b.rows; ++k) {
      halves[k % 2] = std::fma(widen(a.get<std::uint16_t>(m, k)),
                               widen(b.get<std::uint16_t>(k / 2, 2 * n + k % 2)), halves[k % 2]);
    }
    c.set(m, n, c.get<float>(m, n) + (halves[0] + halves[1]));
  });
}

// Signed bytes on the left, and unsigned ones on the right.
inline void _tile_dpbsud(int sums, int left, int right) {
  for_each_sum(sums, left, right, [](Register& c, Register& a, Register& b, int m, int n) {
    std::int32_t sum = c.get<std::int32_t>(m, n);
    for (int k = 0; k < 4 * b.rows; ++k)
      sum += std::int8_t(a.bytes[m][k]) * b.bytes[k / 4][4 * n + k % 4];
    c.set(m, n, sum);
  });
}

}  // namespace software_amx

using namespace software_amx;
