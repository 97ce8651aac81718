#pragma once

#include <ATen/core/Tensor.h>

// Rotary positions. Pair i of a last dimension of 2n is (i, n + i), or (2i, 2i + 1) if it is interleaved.
namespace anypu::vendor_ops::attention {

// Turns each pair (a, b) into (-b, a), or into (-b, -a).
at::Tensor swap_pairs(const at::Tensor& x, bool interleaved, bool negate_both = false);

// In float32. The tables have a value for each element, and broadcast.
at::Tensor rotated(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool interleaved);

// The same for interleaved pairs whose result is not interleaved, as latent attention keeps it.
at::Tensor rotated_apart(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

}  // namespace anypu::vendor_ops::attention
