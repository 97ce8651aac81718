#pragma once

#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

namespace anypu::npu {

// Puts a kernel in front of the operators that the sanitizer needs to see, and of those whose rules no plan
// checks. Call it after all other kernels are registered. See Note [Where rules are checked].
void observe_operators();

// Runs around an operator that PyTorch composes, and may change its arguments and results. The rules see the
// call as it was made, which they would not if the operator had a kernel of its own.
using CompositeAdapter = void (*)(torch::jit::Stack& stack, size_t arguments,
                                  c10::function_ref<void()> compose);
// By a name such as "aten::lstm.input". Call it before observe_operators().
void adapt_composite(const char* name, CompositeAdapter adapter);

}  // namespace anypu::npu
