#include "vendor_ops/cores/quantization.h"

#include <cmath>

#include <ATen/TensorOperators.h>
#include <c10/core/WrapDimMinimal.h>

#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops::quantization {
namespace {

using at::Tensor;

constexpr int64_t kScaleBias = 127;
constexpr int64_t kScaleNan = 255;

}  // namespace

Tensor by_scale(const Tensor& values, const Tensor& scale, const Tensor& offset, bool divides,
                const Dtype& dtype) {
  const Tensor scaled = divides ? as_float(values) / scale : as_float(values) * scale;
  return codes::encode(offset.defined() ? scaled + offset : scaled, dtype);
}

Tensor scales_of_rows(const Tensor& values, const Dtype& dtype, double top) {
  const Tensor peaks = values.size(-1) == 0 ? values.sum(-1) : values.abs().amax(-1);
  return peaks / (top > 0 ? top : codes::largest(dtype));
}

Tensor by_own_scales(const Tensor& values, const Tensor& scales, const Dtype& dtype) {
  return codes::encode(values / scales.masked_fill(scales == 0, 1), dtype);
}

Quantized by_rows(const Tensor& values, const Dtype& dtype, double top) {
  const Tensor wide = as_float(values), scales = scales_of_rows(wide, dtype, top);
  return {by_own_scales(wide, scales.unsqueeze(-1), dtype), scales};
}

Microscaling::Microscaling(const Dtype& dtype, std::string_view round_mode, int64_t scale_alg)
    : dtype(dtype),
      rounding(round_mode == "rint"    ? codes::Rounding::kTiesToEven
               : round_mode == "round" ? codes::Rounding::kTiesAway
                                       : codes::Rounding::kDown),
      rounds_scale_up(scale_alg == 1) {
  ANYPU_EXPECT_SUPPORTED(scale_alg != 2, "scale_alg=2 is not supported: anypu has the rules 0 and 1");
  ANYPU_EXPECT(scale_alg == 0 || (scale_alg == 1 && dtype.bits == 8),
               "scale_alg must be 0, or 1 for float8, but is ", scale_alg);
  ANYPU_EXPECT(round_mode == "rint" || (dtype.bits == 4 && (round_mode == "round" || round_mode == "floor")),
               "round_mode must be 'rint', or 'round' or 'floor' for float4, but is '", round_mode, "'");
}

Output Microscaling::scales_of(c10::SymIntArrayRef shape, at::ScalarType stored) const {
  Output scales = Output::tensor(shape, stored);
  c10::SymInt& length = scales.shape[c10::maybe_wrap_dim(axis, std::ssize(shape), /*wrap_scalar=*/false)];
  length = (length + (2 * block - 1)) / (2 * block);
  scales.shape.emplace_back(2);
  return scales;
}

Quantized Microscaling::operator()(const Tensor& values) const {
  const int64_t place = c10::maybe_wrap_dim(axis, values.dim());
  const Tensor x = values.movedim(place, -1);
  c10::DimVector shape(x.sizes());
  shape.back() = (shape.back() + 2 * block - 1) / (2 * block);
  shape.append({2, block});
  // In float64, where scaling is exact even for subnormal inputs.
  const Tensor blocks = x.new_zeros(shape, at::kDouble);
  const Tensor scaled = blocks.flatten(-3).narrow(-1, 0, x.size(-1)).copy_(x).movedim(-1, place);

  const Tensor peak = blocks.abs().amax(-1), broken = peak.isfinite().logical_not();
  int top_exponent = 0;
  const double top_fraction = std::frexp(codes::largest(dtype), &top_exponent);
  const auto [fraction, peak_exponent] = peak.frexp();
  const Tensor exponent = peak_exponent - top_exponent;
  if (rounds_scale_up) exponent.add_(fraction > top_fraction);
  exponent.clamp_min_(-kScaleBias).masked_fill_(peak == 0, -kScaleBias);
  blocks.mul_(exponent.neg().to(at::kDouble).exp2().masked_fill_(broken, NAN).unsqueeze(-1));
  return {codes::encode(scaled, dtype, rounding),
          (exponent + kScaleBias).masked_fill_(broken, kScaleNan).to(at::kByte).movedim(-2, place)};
}

}  // namespace anypu::vendor_ops::quantization
