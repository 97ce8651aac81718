#pragma once

#include "runtime/streams/executor.h"

namespace anypu::npu::gpu {

// Starts CUDA. Virtual devices are dealt out to the visible GPUs in turn.
std::unique_ptr<runtime::Executor> make_executor();

// Whether this thread is running a task.
bool is_in_task();

}  // namespace anypu::npu::gpu
