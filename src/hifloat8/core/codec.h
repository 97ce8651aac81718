#pragma once

#include <cstddef>
#include <cstdint>

// The HiFloat8 codec on raw memory. docs/hifloat8.md describes the format. Thread-safe.
namespace anypu::hifloat8::core {

enum class Format { kFloat32, kFloat16, kBFloat16 };

constexpr size_t size_of(Format format) { return format == Format::kFloat32 ? 4 : 2; }

struct Encoding {
  Format source = Format::kFloat32;
  // Otherwise ties round away from zero.
  bool hybrid = false;
  // Overflow and infinity give the largest finite value, and NaN gives zero.
  bool saturate = false;
};

inline constexpr uint8_t kLargestCode = 0x6e;
inline constexpr uint8_t kInfinityCode = 0x6f;
inline constexpr uint8_t kNanCode = 0x80;

// The reference: one value, given or returned as its bits. Decoding is exact in every format.
uint8_t encode_one(uint32_t bits, Encoding encoding);
uint32_t decode_one(uint8_t code, Format format);

// Contiguous arrays, of any alignment.
void encode(const void* values, uint8_t* codes, size_t count, Encoding encoding);
void decode(const uint8_t* codes, void* values, size_t count, Format format);

}  // namespace anypu::hifloat8::core
