#pragma once

#include "vendor_ops/cores/attention/attention.h"

// Hands the problems that PyTorch's FlashAttention does faster to it. Each returns false, and does nothing,
// for any other.
namespace anypu::vendor_ops::attention {

// Only on a GPU, since the kernel does not tell a row's maximum. `max` gets the log of its whole sum, and
// `sum` gets 1.
bool flash_forward(const Problem& problem, const Softmax& softmax);
bool flash_backward(const Problem& problem, const Softmax& softmax, const Tensor& grad,
                    const Gradients& gradients);

}  // namespace anypu::vendor_ops::attention
