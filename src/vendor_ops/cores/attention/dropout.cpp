#include "vendor_ops/cores/attention/dropout.h"

#include <cmath>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

namespace anypu::vendor_ops::attention {
namespace {

// SplitMix64, which can start at any place of its sequence.
class KeptEntries {
 public:
  // Only 24 bits of `keep` count, so 0.9 and 1 - 0.1 drop the same entries.
  KeptEntries(npu::RandomDraw numbers, double keep)
      : start_(npu::seed_for(numbers)), threshold_(std::llround(keep * (1 << 24))) {}

  bool has(uint64_t place) const {
    uint64_t word = start_ + place * 0x9e3779b97f4a7c15;
    word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
    word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
    return word >> 40 < threshold_;
  }

 private:
  uint64_t start_, threshold_;
};

}  // namespace

at::Tensor dropout_bits(npu::RandomDraw numbers, double keep, int64_t entries) {
  const KeptEntries kept(numbers, keep);
  at::Tensor bits = at::zeros({dropout_bytes(entries).expect_int()}, at::kByte);
  auto* bytes = bits.mutable_data_ptr<uint8_t>();
  for (int64_t place = 0; place < entries; ++place) bytes[place / 8] |= int{kept.has(place)} << place % 8;
  return bits;
}

at::Tensor dropout_factors(npu::RandomDraw numbers, const at::Tensor& bits, double keep, int64_t first,
                           c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const KeptEntries kept(numbers, keep);
  const uint8_t* bytes = bits.defined() ? bits.const_data_ptr<uint8_t>() : nullptr;
  const float factor = keep > 0 ? static_cast<float>(1 / keep) : 0;
  at::Tensor factors = at::empty(sizes, at::kFloat);
  auto* next = factors.mutable_data_ptr<float>();
  for (int64_t row = 0; row < sizes[0] * sizes[1]; ++row) {
    uint64_t place = first + row / sizes[1] * strides[0] + row % sizes[1] * strides[1];
    for (int64_t column = 0; column < sizes[2]; ++column, place += strides[2]) {
      *next++ = factor * (bytes == nullptr ? kept.has(place) : bytes[place / 8] >> place % 8 & 1);
    }
  }
  return factors;
}

}  // namespace anypu::vendor_ops::attention
