#pragma once

#include "runtime/streams/stream.h"

namespace anypu::npu {

// Whether this PyTorch lets a profiler record the device at all.
bool can_profile();

// Whether a profiler is recording the device.
bool is_profiling();

// While one is, gives a task that also records when it ran. Otherwise the same task.
std::unique_ptr<runtime::Task> profiled(const runtime::Stream& stream, std::unique_ptr<runtime::Task> task);

}  // namespace anypu::npu
