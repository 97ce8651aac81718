#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

// In a dry run, a large CPU tensor is no more touched than a large npu tensor. So a model can be built,
// loaded, converted or offloaded on the CPU. Indices and masks are spared, since they are the program's data.
namespace anypu::npu {

// Gives the CPU an allocator whose large pieces cost nothing until they are touched.
void leave_host_tensors_untouched();

// If the call would touch such a tensor, replaces its arguments with results that are made up, and returns
// true.
bool skip_on_host(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace anypu::npu
