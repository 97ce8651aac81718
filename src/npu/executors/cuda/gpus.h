#pragma once

#include <c10/core/Device.h>

// The machine's GPUs, reached only through c10's device-independent interfaces.
namespace anypu::npu::gpu {

// Throws, saying whether it is PyTorch's CUDA build or a GPU that is missing. It does not start CUDA if it
// can help it.
void check_available();

// Where that npu device lies.
c10::Device gpu_for(int index);

// The GPU of the task that is running on this thread.
c10::Device current_device();

// Waits for this thread's current stream there. On another GPU than the task's, nothing else orders that
// stream.
void finish_work_on(c10::Device device);

}  // namespace anypu::npu::gpu
