#pragma once

#include <optional>

#include <ATen/core/Tensor.h>

namespace anypu::npu {

// An npu tensor in the host's memory, which takes nothing from the device's.
at::Tensor empty_with_swapped_memory(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                                     std::optional<at::Device> device);

}  // namespace anypu::npu
