// Flush-to-zero, for kernels whose values decay. Arithmetic on subnormal floats is about a hundred
// times slower on some processors.
#pragma once

#include <cstdint>

namespace tectum {
namespace {

#if defined(__x86_64__)
using FloatControl = std::uint32_t;
constexpr FloatControl kFlushToZero = 0x8040;  // MXCSR's FTZ and DAZ.

inline FloatControl float_control() {
  FloatControl bits;
  asm volatile("stmxcsr %0" : "=m"(bits));
  return bits;
}
inline void set_float_control(FloatControl bits) {
  asm volatile("ldmxcsr %0" : : "m"(bits) : "memory");
}
#elif defined(__aarch64__)
using FloatControl = std::uint64_t;
constexpr FloatControl kFlushToZero = 1 << 24;  // FPCR's FZ.

inline FloatControl float_control() {
  FloatControl bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
inline void set_float_control(FloatControl bits) {
  asm volatile("msr fpcr, %0" : : "r"(bits) : "memory");
}
#else
// Other processors keep their subnormals, which can only cost time.
using FloatControl = int;
constexpr FloatControl kFlushToZero = 0;

inline FloatControl float_control() { return 0; }
inline void set_float_control(FloatControl) {}
#endif

// While one exists, its thread takes subnormal floats as zero.
class FlushSubnormals {
 public:
  FlushSubnormals() { set_float_control(before_ | kFlushToZero); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { set_float_control(before_); }

 private:
  const FloatControl before_ = float_control();
};

}  // namespace
}  // namespace tectum
