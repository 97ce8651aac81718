#pragma once

#include <c10/core/Allocator.h>

namespace anypu::npu {

c10::Allocator& pinned_allocator();

// Starts nothing.
bool is_pinned(const void* address);

}  // namespace anypu::npu
