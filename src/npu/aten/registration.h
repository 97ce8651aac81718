#pragma once

#include <cstdint>

// PyTorch's operators that need a kernel of their own. Each is called once, when the device is switched on.
namespace anypu::npu {

void register_storage_ops();
// The function reads the vendor's dtype codes.
void register_format_ops(int (*bits_of_dtype)(int64_t code));
void register_copies();
void register_accelerator_ops();
void register_scaled_products();
void register_card_forms();
void register_rnn_cells();
void register_sync_batch_norm();
void register_autocast();
void register_sparse_tensors();
void register_quantized_tensors();

}  // namespace anypu::npu
