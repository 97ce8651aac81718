#pragma once

#include "npu/fused/call.h"

// Attention in float32, a few rows of scores at a time, so that memory grows linearly with the length.
namespace anypu::npu::fused::attention {

void compute_forward(const Call& call);
void compute_backward(const Call& call);

}  // namespace anypu::npu::fused::attention
