#pragma once

namespace anypu::npu {

// Whether this PyTorch lets a profiler record the device at all.
bool can_profile();

// Adds the observer that records when launches really ran, and offers it to torch.profiler.
void register_profiler();

}  // namespace anypu::npu
