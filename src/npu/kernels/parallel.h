#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

// Loops on PyTorch's own threads. at::parallel_for would be serial here, as the library is built without
// OpenMP.
namespace anypu::npu {

// Splits [0, count) into ranges. `cost` is about how many elements one index stands for.
void parallel_ranges(int64_t count, int64_t cost, c10::function_ref<void(int64_t, int64_t)> work);

// Hands out indices one by one, for large and uneven jobs that call operators.
void parallel_jobs(int64_t count, c10::function_ref<void(int64_t)> work);

// Broadcasts the tensors over all but their last dimension, and gives each row's addresses. The first is
// written.
void parallel_rows(at::TensorList tensors, c10::function_ref<void(char* const*)> work);

}  // namespace anypu::npu
