// Ordinary stores in place of non-temporal ones. Included inside a build's namespace.
#pragma once

inline void store_streaming(float* to, Vec value) { __builtin_memcpy(to, &value, sizeof value); }
inline void finish_streaming() {}
