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
constexpr int64_t kBfloat16Steps = 256;

}  // namespace

Tensor by_scale(const Tensor& values, const Tensor& scale, const Tensor& offset, bool divides,
                const Dtype& dtype, codes::Rounding rounding) {
  const Tensor scaled = divides ? as_float(values) / scale : as_float(values) * scale;
  return codes::encode(offset.defined() ? scaled + offset : scaled, dtype, rounding);
}

Tensor scales_of_rows(const Tensor& values, const Dtype& dtype, double top) {
  const Tensor peaks = values.size(-1) == 0 ? values.sum(-1) : values.abs().amax(-1);
  return peaks / (top > 0 ? top : codes::largest(dtype));
}

Tensor by_own_scales(const Tensor& values, const Tensor& scales, const Dtype& dtype,
                     codes::Rounding rounding) {
  return codes::encode(values / scales.masked_fill(scales == 0, 1), dtype, rounding);
}

Quantized by_rows(const Tensor& values, const Dtype& dtype, double top, codes::Rounding rounding) {
  const Tensor wide = as_float(values), scales = scales_of_rows(wide, dtype, top);
  return {by_own_scales(wide, scales.unsqueeze(-1), dtype, rounding), scales};
}

Tensor over_blocks(const Tensor& entries, int64_t dim, int64_t block, int64_t length) {
  return entries.repeat_interleave(block, dim).narrow(dim, 0, length);
}

Output BlockScaling::scales_of(c10::SymIntArrayRef shape) const {
  Output scales = Output::tensor(shape, at::kFloat);
  scales.shape[shape.size() - 2] = (shape[shape.size() - 2] + (rows - 1)) / rows;
  scales.shape.back() = (shape.back() + (columns - 1)) / columns;
  return scales;
}

Tensor BlockScaling::peaks(const Tensor& values) const {
  const Output grid = scales_of(values.sym_sizes());
  c10::DimVector shape(C10_AS_INTARRAYREF_SLOW(grid.shape));
  shape.insert(shape.end() - 1, rows);
  shape.push_back(columns);
  const Tensor blocks = values.new_zeros(shape, at::kFloat);
  blocks.flatten(-2)
      .flatten(-3, -2)
      .narrow(-2, 0, values.size(-2))
      .narrow(-1, 0, values.size(-1))
      .copy_(values);
  return blocks.abs_().amax({-3, -1});
}

Tensor BlockScaling::spread(const Tensor& entries, const Tensor& values) const {
  return over_blocks(over_blocks(entries, -2, rows, values.size(-2)), -1, columns, values.size(-1));
}

Quantized BlockScaling::operator()(const Tensor& values) const {
  Tensor scales = peaks(values).clamp_min_(least_peak) / (top > 0 ? top : codes::largest(dtype));
  if (min_scale > 0) scales.clamp_max_(1 / min_scale);
  if (rounds_up_to_power) {
    const Tensor fractions = std::get<0>(scales.frexp());
    scales = (scales / fractions).where(fractions > 0.5, scales);
  }
  return {by_own_scales(as_float(values), spread(scales, values), dtype, rounding), scales};
}

Tensor BlockScaling::round_trip(const Tensor& values, at::ScalarType of_scales) const {
  const auto [stored, scales] = (*this)(values);
  return codes::decode(stored, dtype) * spread(scales.to(of_scales), values);
}

Microscaling::Microscaling(const Dtype& dtype, std::string_view round_mode, int64_t scale_alg,
                           double dst_type_max)
    : dtype(dtype),
      rounding(codes::rounding_of(round_mode, dtype)),
      rounds_scale_up(scale_alg != 0),
      top(scale_alg == 2 && dst_type_max != 0 ? dst_type_max : codes::largest(dtype)) {
  ANYPU_EXPECT(scale_alg == 0 || scale_alg == (dtype.bits == 8 ? 1 : 2),
               "scale_alg must be 0, 1 for float8 or 2 for float4, but is ", scale_alg);
  const double least = codes::largest(dtype);
  ANYPU_EXPECT(top >= least && top <= 2 * least, "dst_type_max must be 0, or from ", least, " to ", 2 * least,
               ", but is ", dst_type_max);
}

Tensor Microscaling::powers(const Tensor& scales, int64_t length) const {
  const int64_t place = c10::maybe_wrap_dim(axis, scales.dim() - 1);
  const Tensor pairs = codes::decode(scales, *find_dtype("float8_e8m0fnu")).movedim(-1, place + 1);
  return over_blocks(pairs.flatten(place, place + 1), place, block, length);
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
  // A block that only fills the last pair keeps its exponent of 0.
  const Tensor used = peak.flatten(-2).narrow(-1, 0, (x.size(-1) + block - 1) / block);
  if (least_peak > 0) used.masked_fill_((used < least_peak) & (used > (spares_zeros ? 0 : -1)), least_peak);
  int top_exponent = 0;
  const double top_fraction = std::frexp(top, &top_exponent);
  const auto [fraction, peak_exponent] = peak.frexp();
  const Tensor exponent = peak_exponent - top_exponent;
  if (truncates_peak) fraction.mul_(kBfloat16Steps).floor_().div_(kBfloat16Steps);
  if (rounds_scale_up) exponent.add_(fraction > top_fraction);
  exponent.clamp_min_(-kScaleBias).masked_fill_(peak == 0, -kScaleBias);
  blocks.mul_(exponent.neg().to(at::kDouble).exp2().masked_fill_(broken, NAN).unsqueeze(-1));
  return {codes::encode(scaled, dtype, rounding),
          (exponent + kScaleBias).masked_fill_(broken, kScaleNan).to(at::kByte).movedim(-2, place)};
}

}  // namespace anypu::vendor_ops::quantization
