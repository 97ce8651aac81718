#pragma once

#include <c10/util/FunctionRef.h>

#include "vendor_ops/framework/call.h"

namespace anypu::vendor_ops {

// As derive_gradients, for a gradient operator that names its arguments otherwise than the forward call.
// `formula` gets copies of `inputs`, and must not save any other tensor of the call for its gradient.
// Integers among the inputs get no gradient.
Tensors differentiate(Tensors inputs, c10::function_ref<Tensors(const Tensors&)> formula,
                      at::TensorList grads);

}  // namespace anypu::vendor_ops
