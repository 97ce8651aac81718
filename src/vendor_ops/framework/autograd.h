#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {

// The autograd kernel of every operator that has a gradient. `definition` must outlive the graph.
void run_with_gradient(const Operator& definition, const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace anypu::vendor_ops
