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
                    const Dtype& dtype);

// The largest magnitude of each row becomes `top`, or else the dtype's largest value. Zeros get a scale of 0.
Quantized by_rows(const at::Tensor& values, const Dtype& dtype, double top = 0);
// Its two halves, for float32 values that are scaled in another arrangement than by rows.
at::Tensor scales_of_rows(const at::Tensor& values, const Dtype& dtype, double top);
at::Tensor by_own_scales(const at::Tensor& values, const at::Tensor& scales, const Dtype& dtype);

// Each block of values along an axis shares one power of two.
struct Microscaling {
  Microscaling(const Dtype& dtype, std::string_view round_mode = "rint", int64_t scale_alg = 0);

  // The scales are exponents as float8_e8m0fnu stores them, in pairs along a new last dimension.
  Output scales_of(c10::SymIntArrayRef shape, at::ScalarType stored = at::kByte) const;
  Quantized operator()(const at::Tensor& values) const;

  const Dtype& dtype;
  codes::Rounding rounding;
  // The scale is large enough that no value saturates.
  bool rounds_scale_up;
  int64_t axis = -1;
  int64_t block = 32;
};

}  // namespace anypu::vendor_ops::quantization
