#pragma once

namespace anypu::npu {

// Lets PyTorch's older profiler time each operator between two events. It does so without Kineto's timeline.
void register_event_timing();

}  // namespace anypu::npu
