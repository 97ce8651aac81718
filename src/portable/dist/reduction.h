#pragma once

#include <string_view>

#include "portable/dist/channel.h"

namespace anypu::portable {

const char* name_of(dist::ReduceOp op);
// Ignores case and outer spaces.
dist::ReduceOp parse_reduce_op(std::string_view text);

// Reduces a contiguous tensor of any dtype with only what every back end has: sums of float32 and of
// integers, and extremes of integers.
at::Tensor reduce_exactly(const Channel& channel, const at::Tensor& x, dist::ReduceOp op);

}  // namespace anypu::portable
