#include "hifloat8/core/codec.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/float16.h"
#include "hifloat8/core/vector.h"

namespace anypu::hifloat8::core {
namespace {

constexpr int kLeastNormalExponent = -15;
constexpr int kLeastExponent = -22;
constexpr int kGreatestExponent = 15;

// The fields of a normal code, by how many bits the exponent's magnitude has.
struct Fields {
  uint32_t dot;
  int mantissa_bits;
};
constexpr std::array<Fields, 5> kFields{{{0x08, 3}, {0x10, 3}, {0x20, 3}, {0x40, 2}, {0x60, 1}}};

int exponent_bits(int exponent) { return static_cast<int>(std::bit_width<unsigned>(std::abs(exponent))); }

int mantissa_bits(int exponent) {
  return exponent < kLeastNormalExponent ? 0 : kFields[exponent_bits(exponent)].mantissa_bits;
}

// The code of 2^exponent.
uint32_t power_code(int exponent) {
  if (exponent < kLeastNormalExponent) return exponent - kLeastExponent + 1;
  // The exponent's sign takes the place of its magnitude's leading one.
  const auto magnitude = static_cast<unsigned>(std::abs(exponent));
  const unsigned field = exponent < 0 ? magnitude : magnitude - std::bit_floor(magnitude);
  return kFields[exponent_bits(exponent)].dot | field << mantissa_bits(exponent);
}

uint32_t as_float32_bits(uint32_t bits, Format format) {
  if (format == Format::kFloat32) return bits;
  return bits_of(format == Format::kFloat16 ? from_float16(bits) : from_bfloat16(bits));
}

// `dropped` holds the bits that do not fit, from its top bit down.
bool rounds_up(uint32_t dropped, int exponent, uint32_t source_bits, Encoding encoding) {
  if (!encoding.hybrid || std::abs(exponent) <= 3) return dropped >> 31 != 0;
  if (encoding.source == Format::kFloat32) return dropped >> 18 >= (source_bits & 0x3fff);
  return dropped >> 30 >= (source_bits & 1) * 2 + 1;
}

uint32_t magnitude_code(uint32_t magnitude, uint32_t source_bits, Encoding encoding) {
  const int exponent = static_cast<int>(magnitude >> 23) - 127;
  const uint32_t fraction = magnitude << 9;
  if (exponent > kGreatestExponent) return kInfinityCode;
  if (exponent < kLeastExponent - 1) return 0;
  if (exponent < kLeastExponent) return rounds_up(1U << 31 | fraction >> 1, exponent, source_bits, encoding);

  const int kept = mantissa_bits(exponent);
  const uint32_t mantissa = (magnitude & 0x7fffff) >> (23 - kept);
  const uint32_t rounded = mantissa + rounds_up(fraction << kept, exponent, source_bits, encoding);
  if (rounded < 1U << kept) return power_code(exponent) | rounded;
  return exponent == kGreatestExponent ? kInfinityCode : power_code(exponent + 1);
}

std::array<uint32_t, 256> float32_values() {
  std::array<uint32_t, 256> values{};
  for (int exponent = kLeastExponent; exponent <= kGreatestExponent; ++exponent) {
    const int kept = mantissa_bits(exponent);
    for (uint32_t mantissa = 0; mantissa < 1U << kept; ++mantissa) {
      values[power_code(exponent) | mantissa] = (exponent + 127) << 23 | mantissa << (23 - kept);
    }
  }
  values[kInfinityCode] = 0x7f800000;
  for (size_t code = 0; code < 128; ++code) values[code + 128] = values[code] | 1U << 31;
  values[kNanCode] = 0x7fc00000;
  return values;
}

DecodeTable make_decode_table(Format format) {
  DecodeTable table{};
  for (size_t code = 0; code < 256; ++code) {
    const uint32_t bits = decode_one(code, format);
    table.low[code] = bits & 0xff;
    table.high[code] = bits >> 8;
  }
  return table;
}

}  // namespace

uint8_t encode_one(uint32_t bits, Encoding encoding) {
  const uint32_t wide = as_float32_bits(bits, encoding.source);
  const uint32_t magnitude = wide & 0x7fffffff;
  if (magnitude > 0x7f800000) return encoding.saturate ? 0 : kNanCode;
  uint32_t code = magnitude_code(magnitude, bits, encoding);
  if (encoding.saturate && code == kInfinityCode) code = kLargestCode;
  // A negative zero would be NaN.
  return code == 0 ? 0 : code | (wide >> 24 & 0x80);
}

uint32_t decode_one(uint8_t code, Format format) {
  static const std::array<uint32_t, 256> values = float32_values();
  if (format == Format::kFloat32) return values[code];
  const float value = from_bits(values[code]);
  return format == Format::kFloat16 ? to_float16(value) : to_bfloat16(value);
}

void encode(const void* values, uint8_t* codes, size_t count, Encoding encoding) {
  const auto finish = [&]<typename Bits>(Bits bits) {
    for (size_t i = encode_vectors(values, codes, count, encoding); i < count; ++i) {
      std::memcpy(&bits, static_cast<const char*>(values) + i * sizeof bits, sizeof bits);
      codes[i] = encode_one(bits, encoding);
    }
  };
  encoding.source == Format::kFloat32 ? finish(uint32_t{}) : finish(uint16_t{});
}

void decode(const uint8_t* codes, void* values, size_t count, Format format) {
  static const std::array tables{make_decode_table(Format::kBFloat16), make_decode_table(Format::kFloat16)};
  const DecodeTable& table = tables[format == Format::kFloat16 ? 1 : 0];
  const auto finish = [&]<typename Bits>(Bits bits) {
    for (size_t i = decode_vectors(codes, values, count, format, table); i < count; ++i) {
      bits = static_cast<Bits>(table.high[codes[i]] << 8 | table.low[codes[i]]) << (8 * sizeof bits - 16);
      std::memcpy(static_cast<char*>(values) + i * sizeof bits, &bits, sizeof bits);
    }
  };
  format == Format::kFloat32 ? finish(uint32_t{}) : finish(uint16_t{});
}

}  // namespace anypu::hifloat8::core
