#pragma once

#include <span>

#include "collectives/types.h"

namespace anypu::collectives {

// Combines `bytes` of every source, element by element and in the order given, into `output`, which may be
// one of the sources. Half types accumulate in float32, integers wrap, and MIN and MAX keep NaN.
using ReduceKernel = void (*)(std::byte* output, std::span<const std::byte* const> sources, size_t bytes);

// Null when the reduction means nothing for the type.
ReduceKernel find_reduce_kernel(DataType type, Reduction reduction);

}  // namespace anypu::collectives
