#pragma once

#include "vendor_ops/framework/call.h"

// Attention in float32, a few rows of scores at a time, so that memory grows linearly with the length.
namespace anypu::vendor_ops::attention {

void compute_forward(const Call& call);
void compute_backward(const Call& call);

}  // namespace anypu::vendor_ops::attention
