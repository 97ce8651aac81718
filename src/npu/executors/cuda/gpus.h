#pragma once

#include <memory>

#include <c10/core/Device.h>

#include "runtime/streams/task.h"

// The machine's GPUs, reached only through c10's device-independent interfaces.
namespace anypu::npu::gpu {

// Throws, saying whether it is PyTorch's CUDA build or a GPU that is missing. It does not start CUDA if it
// can help it.
void check_available();

// The GPU of the task that is running on this thread.
c10::Device current_device();

// Waits for this thread's current stream there. On another GPU than the task's, nothing else orders that
// stream.
void finish_work_on(c10::Device device);

// A task that ends when the GPU has done its work, and not once the GPU has been told of it.
std::unique_ptr<runtime::Task> awaited(std::unique_ptr<runtime::Task> task);

}  // namespace anypu::npu::gpu
