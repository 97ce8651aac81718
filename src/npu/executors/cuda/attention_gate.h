#pragma once

#include <ATen/SDPBackend.h>

// A card lacks CUDA's attention operators, so a program that names one must fail here too. PyTorch's own
// scaled_dot_product_attention has to reach them on npu tensors, though.
namespace anypu::npu::gpu {

// Lets this thread's next call of that kernel pass, and later its backward. A kernel that was chosen for a
// trace passes from then on, since the traced graph names it.
void admit_attention(at::SDPBackend kernel, bool traced);

void register_gated_attention();

}  // namespace anypu::npu::gpu
