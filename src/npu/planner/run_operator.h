#pragma once

#include "npu/kernels/operator_info.h"

namespace anypu::npu {

// Launches an operator's CPU or GPU kernel on npu tensors, and replaces its arguments on the stack with its
// results.
void run_operator(const OperatorInfo& info, torch::jit::Stack& stack);

}  // namespace anypu::npu
