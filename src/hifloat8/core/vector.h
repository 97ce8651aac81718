#pragma once

#include <array>

#include "hifloat8/core/codec.h"

namespace anypu::hifloat8::core {

// The low and high bytes of each code's 16-bit value. For float32 they are its upper half.
struct DecodeTable {
  std::array<uint8_t, 256> low;
  std::array<uint8_t, 256> high;
};

// Each converts as many whole vectors as fit, and returns how many elements that was.
size_t encode_vectors(const void* values, uint8_t* codes, size_t count, Encoding encoding);
size_t decode_vectors(const uint8_t* codes, void* values, size_t count, Format format,
                      const DecodeTable& table);

}  // namespace anypu::hifloat8::core
