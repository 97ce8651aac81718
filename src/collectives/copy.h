#pragma once

#include <cstddef>

namespace anypu::collectives {

// The ranges must not overlap.
using CopyKernel = void (*)(std::byte* to, const std::byte* from, size_t bytes);

// For one of many copies that write `total_bytes` in all. If that is more than the caches hold, the kernel
// writes past them, which saves reading the memory that it is about to overwrite.
CopyKernel copy_kernel(size_t total_bytes = 0);

}  // namespace anypu::collectives
