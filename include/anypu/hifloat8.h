#pragma once

#include <ATen/core/Tensor.h>

// HiFloat8 values travel in uint8 tensors. Both functions are operators, so they take any device and any
// strides, and return a new tensor. Devices other than cpu, cuda and npu compute on the host.
namespace anypu::hifloat8 {

enum class Rounding { kTiesAway, kHybrid };

// Takes float32, float16 or bfloat16. `saturate` turns overflow and infinity into ±32768, and NaN into 0.
at::Tensor encode(const at::Tensor& x, Rounding rounding = Rounding::kTiesAway, bool saturate = false);

// Exact in float32, float16 and bfloat16.
at::Tensor decode(const at::Tensor& bytes, at::ScalarType dtype = at::kFloat);

}  // namespace anypu::hifloat8
