#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Storage.h>

// Several storages in one allocation, as the vendor's combined tensors are.
namespace anypu::npu {

// Makes `storage` use the memory of `whole` from that byte on. It keeps its size and format, and not its
// values.
void move_storage_into(const c10::Storage& storage, const c10::Storage& whole, int64_t offset);

// The same memory, layout and format, but it keeps nothing alive.
at::Tensor weak_alias_of(const at::Tensor& tensor);

// Where the memory's format is kept. Null for empty storages and for memory that came from elsewhere.
int* format_tag(const c10::DataPtr& data);

}  // namespace anypu::npu
