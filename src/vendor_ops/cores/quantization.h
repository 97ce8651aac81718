#pragma once

#include <ATen/core/Tensor.h>

#include "vendor_ops/framework/dtypes.h"

namespace anypu::vendor_ops::quantization {

// Puts codes of `bits` bits together along the last dimension, the first in the lowest bits of a byte.
at::Tensor pack(const at::Tensor& codes, int bits);
at::Tensor unpack(const at::Tensor& bytes, int bits);

struct Microscaled {
  // As a tensor holds them, or in float64 if only rounding to PyTorch's dtype is left.
  at::Tensor values;
  // The exponents as float8_e8m0fnu stores them, in pairs along a new last dimension.
  at::Tensor scales;
};

// Each block of values along the axis shares one power of two. `dtype` is a float of 8 or 4 bits.
Microscaled microscale(const at::Tensor& input, int64_t axis, int64_t block, const Dtype& dtype);

}  // namespace anypu::vendor_ops::quantization
