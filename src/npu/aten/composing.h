#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Resize.h>

#include "npu/planner/run_operator.h"

// For the kernels that are composed of other operators.
namespace anypu::npu {

// Runs the executor's kernel for the operator, which the dispatcher would no longer reach.
template <typename... Arguments>
at::Tensor run_plain_kernel(const char* name, const char* overload, Arguments&&... arguments) {
  torch::jit::Stack stack{c10::IValue(std::forward<Arguments>(arguments))...};
  run_operator(operator_info(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload)), stack);
  return stack[0].toTensor();
}

// Makes the `out=` form of a function whose last argument is then the output.
template <auto Function>
struct IntoOut;
template <typename... Arguments, at::Tensor (*Function)(Arguments...)>
struct IntoOut<Function> {
  static at::Tensor& call(Arguments... arguments, at::Tensor& out) {
    const at::Tensor result = Function(arguments...);
    TORCH_CHECK(out.scalar_type() == result.scalar_type(), "Expected out tensor to have dtype ",
                result.dtype(), ", but got ", out.dtype(), " instead");
    TORCH_CHECK(out.device() == result.device(), "Expected out tensor to have device ", result.device(),
                ", but got ", out.device(), " instead");
    at::native::resize_output(out, result.sizes());
    return out.copy_(result);
  }
};

}  // namespace anypu::npu
