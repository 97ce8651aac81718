#pragma once

#include <ATen/core/Tensor.h>

namespace anypu::corruption {

// The vendor's test. If a row's sum is off, it recomputes the product into c, and answers with a 0-dim bool
// tensor whether that changed any row's mean magnitude. It waits for the device.
at::Tensor matmul_checksum(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c);

}  // namespace anypu::corruption
