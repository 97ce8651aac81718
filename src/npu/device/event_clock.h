#pragma once

#include <cstdint>

#include <c10/core/Event.h>

namespace anypu::npu {

// Waits for a timed event, and returns when it was reached, in microseconds of a steady clock. Thread-safe.
int64_t recorded_time(const c10::Event& event);

}  // namespace anypu::npu
