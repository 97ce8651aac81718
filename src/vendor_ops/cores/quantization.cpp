#include "vendor_ops/cores/quantization.h"

#include <algorithm>
#include <array>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

namespace anypu::vendor_ops::quantization {
namespace {

using at::Tensor;

constexpr int64_t kScaleBias = 127;
constexpr int64_t kScaleNan = 255;

struct SmallFloat {
  std::string_view name;
  int64_t largest_exponent;
  double largest;
};
constexpr std::array<SmallFloat, 4> kSmallFloats{{{"float8_e5m2", 15, 57344},
                                                  {"float8_e4m3fn", 8, 448},
                                                  {"float4_e2m1fn_x2", 2, 6},
                                                  {"float4_e1m2fn_x2", 0, 1.75}}};

Tensor bit_places(const Tensor& like, int bits) {
  return at::arange(0, 8, bits, like.options().dtype(at::kByte));
}

Tensor four_bit_codes(const Tensor& values, const SmallFloat& format) {
  const Tensor size = values.abs().nan_to_num(0);
  // e1m2 has even steps. Those of e2m1 double at 2 and at 4.
  const Tensor steps =
      format.largest_exponent == 0 ? size * 4 : (size * 2).minimum(size + 2).minimum(size / 2 + 4);
  return steps.round().to(at::kByte) + values.signbit().to(at::kByte) * 8;
}

}  // namespace

Tensor pack(const Tensor& codes, int bits) {
  const Tensor groups = codes.to(at::kByte).unflatten(-1, {codes.size(-1) * bits / 8, 8 / bits});
  return groups.bitwise_left_shift(bit_places(codes, bits)).sum(-1, /*keepdim=*/false, at::kByte);
}

Tensor unpack(const Tensor& bytes, int bits) {
  return bytes.unsqueeze(-1)
      .bitwise_right_shift(bit_places(bytes, bits))
      .bitwise_and_((1 << bits) - 1)
      .flatten(-2);
}

Microscaled microscale(const Tensor& input, int64_t axis, int64_t block, const Dtype& dtype) {
  const auto* format = std::ranges::find(kSmallFloats, dtype.name, &SmallFloat::name);
  TORCH_INTERNAL_ASSERT(format != kSmallFloats.end());
  axis = c10::maybe_wrap_dim(axis, input.dim());
  const Tensor x = input.movedim(axis, -1);
  c10::DimVector shape(x.sizes());
  shape.back() = (shape.back() + 2 * block - 1) / (2 * block);
  shape.append({2, block});
  // In float64, where scaling is exact even for subnormal inputs.
  const Tensor blocks = x.new_zeros(shape, at::kDouble);
  const Tensor values = blocks.flatten(-3).narrow(-1, 0, x.size(-1)).copy_(x).movedim(-1, axis);

  const Tensor peak = blocks.abs().amax(-1);
  const Tensor exponent = (std::get<1>(peak.frexp()) - (1 + format->largest_exponent))
                              .clamp_min_(-kScaleBias)
                              .masked_fill_(peak == 0, -kScaleBias);
  const Tensor broken = peak.isfinite().logical_not();
  blocks.mul_(exponent.neg().to(at::kDouble).exp2().masked_fill_(broken, NAN).unsqueeze(-1))
      .clamp_(-format->largest, format->largest);
  return {dtype.is_packed() ? pack(four_bit_codes(values, *format), dtype.bits) : values,
          (exponent + kScaleBias).masked_fill_(broken, kScaleNan).movedim(-2, axis)};
}

}  // namespace anypu::vendor_ops::quantization
