#pragma once

#include "vendor_ops/cores/codes.h"

// Choosing scales for values.
namespace anypu::vendor_ops::quantization {

// What `dst_type` and its like may name.
inline constexpr std::string_view kByteDtypes = "int8|float8_e4m3fn|float8_e5m2|hifloat8";
inline constexpr std::string_view kDynamicDtypes = "int8|int4|float8_e4m3fn|float8_e5m2|hifloat8";
inline constexpr std::string_view kMicroscaledDtypes =
    "float4_e2m1fn_x2|float4_e1m2fn_x2|float8_e5m2|float8_e4m3fn";

// Both as their tensors hold them.
struct Quantized {
  at::Tensor values, scales;
};

// values / scale + offset, or with a product in place of the quotient. The offset may be undefined.
at::Tensor by_scale(const at::Tensor& values, const at::Tensor& scale, const at::Tensor& offset, bool divides,
                    const Dtype& dtype, codes::Rounding rounding = {});

// The largest magnitude of each row becomes `top`, or else the dtype's largest value. Zeros get a scale of 0.
Quantized by_rows(const at::Tensor& values, const Dtype& dtype, double top = 0,
                  codes::Rounding rounding = {});
// Its two halves, for float32 values that are scaled in another arrangement than by rows.
at::Tensor scales_of_rows(const at::Tensor& values, const Dtype& dtype, double top);
at::Tensor by_own_scales(const at::Tensor& values, const at::Tensor& scales, const Dtype& dtype,
                         codes::Rounding rounding = {});

// For each of `length` places along a dimension, the entry of its block.
at::Tensor over_blocks(const at::Tensor& entries, int64_t dim, int64_t block, int64_t length);

// Each block of the last two dimensions shares one scale of float32.
struct BlockScaling {
  Output scales_of(c10::SymIntArrayRef shape) const;
  // The largest magnitude in each block.
  at::Tensor peaks(const at::Tensor& values) const;
  // From an entry for each block to one for each of the values.
  at::Tensor spread(const at::Tensor& entries, const at::Tensor& values) const;
  Quantized operator()(const at::Tensor& values) const;
  // What the values mean once they are quantized, if their scales are kept in that dtype. In float32.
  at::Tensor round_trip(const at::Tensor& values, at::ScalarType of_scales = at::kFloat) const;

  const Dtype& dtype;
  int64_t rows = 1, columns = 128;
  codes::Rounding rounding = {};
  // What a block's peak becomes. 0 is the dtype's largest value.
  double top = 0;
  double least_peak = 0;
  // The vendor's name. If it is positive, no scale is above its reciprocal.
  double min_scale = 0;
  bool rounds_up_to_power = false;
};

// Each block of values along an axis shares one power of two.
struct Microscaling {
  Microscaling(const Dtype& dtype, std::string_view round_mode = "rint", int64_t scale_alg = 0,
               double dst_type_max = 0);

  // The scales are exponents as float8_e8m0fnu stores them, in pairs along a new last dimension.
  Output scales_of(c10::SymIntArrayRef shape, at::ScalarType stored = at::kByte) const;
  Quantized operator()(const at::Tensor& values) const;
  // What such scales mean for each of `length` values along the axis.
  at::Tensor powers(const at::Tensor& scales, int64_t length) const;

  const Dtype& dtype;
  codes::Rounding rounding;
  // The scale is large enough that no value is above `top`.
  bool rounds_scale_up;
  double top;
  double least_peak = 0;
  // Whether a block of zeros keeps the least exponent, in spite of least_peak.
  bool spares_zeros = false;
  // Whether a peak first loses the bits that a bfloat16 lacks.
  bool truncates_peak = false;
  int64_t axis = -1;
  int64_t block = 32;
};

}  // namespace anypu::vendor_ops::quantization
