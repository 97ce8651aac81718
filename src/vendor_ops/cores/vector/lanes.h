#pragma once

#include <cstdint>

#include <c10/core/ScalarType.h>

#include "base/float16.h"
#include "base/instruction_set.h"

// What it takes for a plain loop to become vector code at -O2.
#ifdef __clang__
#define ANYPU_INDEPENDENT
#else
#define ANYPU_INDEPENDENT _Pragma("GCC ivdep")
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

// Each dtype as it is stored.
struct Float32 {
  using Stored = float;
  static float load(float value) { return value; }
  static float store(float value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  static float load(uint16_t value) { return from_bfloat16(value); }
  static uint16_t store(float value) { return to_bfloat16(value); }
};

struct Float16 {
  using Stored = uint16_t;
  static float load(uint16_t value) { return from_float16(value); }
  static uint16_t store(float value) { return to_float16(value); }
};

// Reads and writes a row in float32.
template <typename Format>
struct Row {
  float operator[](int64_t i) const { return Format::load(data[i]); }
  void set(int64_t i, float value) const { data[i] = Format::store(value); }
  typename Format::Stored* data;
};

// Calls body(row), where row(address, offset) is a Row of the dtype. It runs with the widest instructions.
template <typename Body>
inline void with_rows_of(c10::ScalarType dtype, Body body) {
  const auto run = [&]<typename Format>(Format) {
    run_vectorized([body] {
      body([](void* data, int64_t offset) {
        return Row<Format>{static_cast<typename Format::Stored*>(data) + offset};
      });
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
