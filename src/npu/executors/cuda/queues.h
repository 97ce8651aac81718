#pragma once

#include "runtime/streams/executor.h"

namespace anypu::npu::gpu {

// Starts CUDA.
std::unique_ptr<runtime::Executor> make_queues();

// Whether this thread is running a task.
bool is_in_task();

}  // namespace anypu::npu::gpu
