#pragma once

// Sends scaled_dot_product_attention to the CPU's fused kernel.
namespace anypu::npu {

void register_host_attention();

}  // namespace anypu::npu
