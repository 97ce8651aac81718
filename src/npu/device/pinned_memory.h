#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/TensorBase.h>

namespace anypu::npu {

at::HostAllocator& pinned_allocator();

// Neither starts anything.
bool is_pinned(const void* address);
bool lies_in_pinned_memory(const at::TensorBase& tensor);

}  // namespace anypu::npu
