#pragma once

#include <bit>
#include <cstdint>

// Conversions between float and the two half types, rounding to nearest even. They have no branches, so a
// loop over them becomes vector code.
namespace anypu {

// A choice without a branch, which the compiler may not make of floating-point code by itself.
inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}
inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int32_t magnitude_of(float value) { return static_cast<int32_t>(bits_of(value) & 0x7fffffff); }

inline float from_float16(uint16_t value) {
  const int32_t magnitude = value & 0x7fff;
  const uint32_t normal = (magnitude << 13) + choose(magnitude >= 0x7c00, 224 << 23, 112 << 23);
  const uint32_t subnormal = bits_of(static_cast<float>(magnitude) * 0x1p-24F);
  return from_bits(choose(magnitude < 0x400, subnormal, normal) | (value & 0x8000U) << 16);
}

inline uint16_t to_float16(float value) {
  const int32_t magnitude = magnitude_of(value);
  const uint32_t normal =
      static_cast<uint32_t>(magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding one half leaves the subnormal's digits, rounded, in the last places.
  const uint32_t subnormal = bits_of(from_bits(magnitude) + 0.5F) - bits_of(0.5F);
  const uint32_t finite = choose(magnitude < 113 << 23, subnormal, normal);
  const uint32_t special = choose(magnitude > 0x7f800000, 0x7e00, 0x7c00);
  return choose(magnitude >= 143 << 23, special, finite) | (bits_of(value) >> 16 & 0x8000);
}

// Leaves the nearest bfloat16 in the upper half. It changes a uint32_t or a vector of them in place, because
// the way to pass a vector by value depends on the instruction set. A NaN stays one only if its lower half is
// zero, as it is after arithmetic on bfloat16 values.
template <typename Bits>
void round_to_bfloat16(Bits& bits) {
  bits += 0x7fff + (bits >> 16 & 1);
}

inline float from_bfloat16(uint16_t value) { return from_bits(static_cast<uint32_t>(value) << 16); }

inline uint16_t to_bfloat16(float value) {
  uint32_t bits = bits_of(value);
  round_to_bfloat16(bits);
  return choose(magnitude_of(value) > 0x7f800000, 0x7fc00000, bits) >> 16;
}

}  // namespace anypu
