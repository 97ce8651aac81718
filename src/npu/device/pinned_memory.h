#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/Allocator.h>

namespace anypu::npu {

c10::Allocator& pinned_allocator();

// With a GPU: its own pinned memory, which it copies to and from faster than the pages of the one above.
c10::Allocator& page_locked_allocator();

// Starts nothing.
bool is_pinned(const void* address);
// Much quicker, but blind to tensors made from the address of pinned memory.
bool has_pinned_storage(const at::TensorBase& tensor);

}  // namespace anypu::npu
