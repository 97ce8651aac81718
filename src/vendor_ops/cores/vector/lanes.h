#pragma once

#include <bit>
#include <cstdint>

#include <c10/core/ScalarType.h>

// What it takes for a plain loop to become vector code at -O2, with the instructions chosen at run time.
#if defined(__x86_64__) && __GNUC__ >= 12
#define ANYPU_VECTORIZED \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), flatten))
#define ANYPU_INDEPENDENT _Pragma("GCC ivdep")
#else
#define ANYPU_VECTORIZED __attribute__((flatten))
#define ANYPU_INDEPENDENT
#endif

namespace anypu::vendor_ops::cpu {

inline constexpr int kLanes = 16;

// Calls body(index, lane) for indices that do not depend on each other.
template <typename Body>
inline void for_lanes(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    ANYPU_INDEPENDENT
    for (int lane = 0; lane < kLanes; ++lane) body(first + lane, lane);
  }
  for (; first < count; ++first) body(first, 0);
}

template <typename Term>
inline float sum_of(int64_t count, Term term) {
  float sums[kLanes] = {};
  for_lanes(count, [&](int64_t i, int lane) { sums[lane] += term(i); });
  float total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

// A choice without a branch, which the compiler may not make of floating-point code by itself.
inline uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}
inline uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
inline float from_bits(uint32_t bits) { return std::bit_cast<float>(bits); }
inline int32_t magnitude_of(float value) { return static_cast<int32_t>(bits_of(value) & 0x7fffffff); }

// Each dtype as it is stored, with branch-free conversions that round to nearest even.
struct Float32 {
  using Stored = float;
  static float load(float value) { return value; }
  static float store(float value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float load(uint16_t value) { return from_bits(static_cast<uint32_t>(value) << 16); }
  static uint16_t store(float value) {
    const uint32_t bits = bits_of(value);
    return choose(magnitude_of(value) > 0x7f800000, 0x7fc00000, bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Stored = uint16_t;
  static float load(uint16_t value) {
    const int32_t magnitude = value & 0x7fff;
    const uint32_t normal = (magnitude << 13) + choose(magnitude >= 0x7c00, 224 << 23, 112 << 23);
    const uint32_t subnormal = bits_of(static_cast<float>(magnitude) * 0x1p-24F);
    return from_bits(choose(magnitude < 0x400, subnormal, normal) | (value & 0x8000U) << 16);
  }
  static uint16_t store(float value) {
    const int32_t magnitude = magnitude_of(value);
    const uint32_t normal =
        static_cast<uint32_t>(magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Adding one half leaves the subnormal's digits, rounded, in the last places.
    const uint32_t subnormal = bits_of(from_bits(magnitude) + 0.5F) - bits_of(0.5F);
    const uint32_t finite = choose(magnitude < 113 << 23, subnormal, normal);
    const uint32_t special = choose(magnitude > 0x7f800000, 0x7e00, 0x7c00);
    return choose(magnitude >= 143 << 23, special, finite) | (bits_of(value) >> 16 & 0x8000);
  }
};

// Reads and writes a row in float32.
template <typename Format>
struct Row {
  float operator[](int64_t i) const { return Format::load(data[i]); }
  void set(int64_t i, float value) const { data[i] = Format::store(value); }
  typename Format::Stored* data;
};

// Calls body(row), where row(address, offset) is a Row of the dtype.
template <typename Body>
inline void with_rows_of(c10::ScalarType dtype, Body body) {
  const auto run = [&]<typename Format>(Format) {
    body([](void* data, int64_t offset) {
      return Row<Format>{static_cast<typename Format::Stored*>(data) + offset};
    });
  };
  if (dtype == c10::kFloat) return run(Float32());
  if (dtype == c10::kBFloat16) return run(BFloat16());
  run(Float16());
}

// Within a few units in the last place.
inline float sigmoid(float x) {
  const bool underflows = magnitude_of(x) > magnitude_of(87.0F);
  // exp(-|x|) = 2^n * exp(r). Adding the large constant rounds n into the last places.
  const float t = from_bits(bits_of(x) | 0x80000000);
  const float shifted = t * 1.44269504F + 0x1.8p23F;
  const float n = shifted - 0x1.8p23F;
  const float r = t - n * 0.693359375F + n * 2.12194440e-4F;
  // Grouped in pairs, since one long chain of products would leave the processor waiting.
  const float r2 = r * r;
  const float series =
      (1 + r) + r2 * ((1 / 2.0F + r * (1 / 6.0F)) + r2 * (1 / 24.0F + r * (1 / 120.0F) + r2 * (1 / 720.0F)));
  const uint32_t decay = choose(underflows, 0, bits_of(series) + (bits_of(shifted) << 23));
  return from_bits(choose(static_cast<int32_t>(bits_of(x)) < 0, decay, bits_of(1.0F))) /
         (1 + from_bits(decay));
}

}  // namespace anypu::vendor_ops::cpu
