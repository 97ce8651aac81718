#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

#include "runtime/sanitizer/selection.h"
#include "runtime/streams/stream.h"

namespace anypu::npu {

// Reads, from a CPU tensor of the target's sizes, the elements that the launch uses. The indices are CPU
// copies.
using Picker =
    std::function<at::Tensor(const at::Tensor& like_target, const std::vector<at::Tensor>& indices)>;

// For Access::selection, where a launch that is about to be made on the stream uses only the elements of
// `target` that `indices` pick. Undefined indices stay undefined. Null unless the sanitizer is on.
std::shared_ptr<runtime::Selection> select_elements(const runtime::Stream& stream, const at::Tensor& target,
                                                    std::vector<at::Tensor> indices, Picker pick);

}  // namespace anypu::npu
