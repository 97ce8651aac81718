#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "npu/fused/operator.h"

namespace anypu::npu::fused {

// The autograd kernel of every operator that has a gradient. `definition` must outlive the graph.
void run_with_gradient(const Operator& definition, const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace anypu::npu::fused
