#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

// Older releases have one flag for timed events, and newer ones a bit of the same value among others.
namespace anypu::torch_compat {

constexpr c10::EventFlag event_flag(bool timed) { return static_cast<c10::EventFlag>(timed ? 1 : 0); }
constexpr bool is_timed(c10::EventFlag flag) { return (static_cast<unsigned>(flag) & 1U) != 0; }

}  // namespace anypu::torch_compat
