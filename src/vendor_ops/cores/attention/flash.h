#pragma once

#include "vendor_ops/framework/call.h"

// Hands the calls that PyTorch's FlashAttention does faster to it. Each returns false, and does nothing, for
// any other.
namespace anypu::vendor_ops::attention {

// Only on a GPU, since the kernel does not tell a row's maximum. softmax_max gets the log of its whole sum,
// and softmax_sum gets 1.
bool flash_forward(const Call& call);
bool flash_backward(const Call& call);

}  // namespace anypu::vendor_ops::attention
