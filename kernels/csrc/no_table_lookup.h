// For builds that decode weights by arithmetic. Included inside a build's namespace.
#pragma once

constexpr bool kHasTableLookup = false;
// Never called. They are declared so that the code for builds with lookups still parses.
inline Words look_up_halves(Words, const std::uint16_t*) { __builtin_trap(); }
inline Words look_up_bytes(Words, const std::uint8_t*) { __builtin_trap(); }
inline Words join_bytes(Words, Words, int) { __builtin_trap(); }
