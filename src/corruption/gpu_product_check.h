#pragma once

#include <optional>

#include <ATen/core/Tensor.h>

#include "corruption/core/product_check.h"

namespace anypu::corruption {

// Whether the tensor's memory is a GPU's, as an npu tensor's may be.
bool lies_on_gpu(const at::Tensor& tensor);

// The verdicts on the rows and on the columns of c, from sums that the GPU takes in float64 and that reach
// the host in one copy. Empty if a sum is not finite, since only the elements can tell why. All three are on
// one device.
std::optional<std::pair<at::Tensor, at::Tensor>> judge_on_gpu(const at::Tensor& a, const at::Tensor& b,
                                                              const at::Tensor& c,
                                                              const Arithmetic& arithmetic);

}  // namespace anypu::corruption
