#pragma once

#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>

namespace anypu::npu::gpu {

// What PyTorch would choose for GPU tensors of these shapes. It reads no memory.
at::SDPBackend choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const std::optional<at::Tensor>& mask, double dropout, bool causal,
                                std::optional<double> scale, bool grouped_heads);

void register_attention();

}  // namespace anypu::npu::gpu
