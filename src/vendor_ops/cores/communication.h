#pragma once

#include <ATen/core/Tensor.h>

#include "vendor_ops/framework/group.h"

// Collectives inside an operator's work. They block until the other ranks have made the same call.
namespace anypu::vendor_ops::communication {

// In float32. Every rank gets the same bits. `values` may be overwritten.
at::Tensor sum_over_ranks(const Group& group, const at::Tensor& values);

}  // namespace anypu::vendor_ops::communication
