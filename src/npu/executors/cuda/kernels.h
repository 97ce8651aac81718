#pragma once

#include "npu/kernels/generator.h"
#include "npu/kernels/operator_info.h"

namespace anypu::npu::gpu {

// Calls the operator's GPU kernel on the aliases on the stack. If there is none, or none for integers, it
// calls the CPU kernel on copies. All results are on the GPU, and come from the lending allocator wherever
// that can be arranged. For a task, in a KernelScope.
void call_kernel(const OperatorInfo& info, torch::jit::Stack& stack, RandomDraw draw);

void register_lent_tensors();

}  // namespace anypu::npu::gpu
