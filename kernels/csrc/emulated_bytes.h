// Picks a byte of each lane with shifts. Included inside a build's namespace.
#pragma once

// Moves it to the top of its lane, and clears the others.
inline Ints to_top_byte(Words bytes, int byte) {
  return (Ints)(byte == 0 ? bytes << 24 : bytes << (24 - 8 * byte) & 0xFF000000u);
}
