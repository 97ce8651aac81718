#pragma once

#include <memory>

#include <ATen/core/TensorBase.h>
#include <c10/util/SmallVector.h>

#include "runtime/memory/block_pool.h"
#include "runtime/sanitizer/ordering.h"

namespace anypu::npu {

// The caching allocator's deleter, which it sets when it is registered.
extern c10::DeleterFnPtr block_deleter;

// The context of a storage that shares its allocation with others, as the vendor's combined tensors do.
struct StoragePart {
  static void destroy(void* part);
  static StoragePart* of(const c10::DataPtr& data) { return data.cast_context<StoragePart>(destroy); }

  // Freed with its last part.
  std::shared_ptr<c10::DataPtr> allocation;
  // Each part has a format of its own, or -1 for the default.
  int format = -1;
};

// Null for empty storages and for memory that came from elsewhere.
inline runtime::Block* block_of(const c10::DataPtr& data) {
  if (auto* block = data.cast_context<runtime::Block>(block_deleter)) return block;
  const StoragePart* part = StoragePart::of(data);
  return part == nullptr ? nullptr : part->allocation->cast_context<runtime::Block>(block_deleter);
}

// Memory that a launch uses. It borrows from the tensor for the length of the call.
struct Access {
  enum class Mode : uint8_t { kRead, kWrite, kUpdate };

  static Access of(const at::TensorBase& tensor, Mode mode, const char* argument = nullptr) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const c10::DataPtr& data = impl.storage().data_ptr();
    const runtime::Block* block = block_of(data);
    const size_t item = impl.itemsize();
    return {static_cast<const char*>(data.get()) + impl.storage_offset() * item,
            item,
            impl.sizes(),
            impl.strides(),
            mode,
            block != nullptr ? block->allocation : runtime::AllocationId(),
            argument,
            c10::typeMetaToScalarType(impl.dtype())};
  }
  // Where it is not known whether what is written is also read.
  static Access of(const at::TensorBase& tensor, bool writes, const char* argument = nullptr) {
    return of(tensor, writes ? Mode::kUpdate : Mode::kRead, argument);
  }
  static Access bytes(const void* first, size_t count, Mode mode) { return {first, count, {}, {}, mode}; }

  bool writes() const { return mode != Mode::kRead; }
  runtime::Use as_use() const {
    return {{first, item_size, {sizes.data(), sizes.size()}, {strides.data(), strides.size()}},
            writes(),
            selection != nullptr ? *selection : nullptr};
  }

  const void* first;
  size_t item_size;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  Mode mode;
  runtime::AllocationId allocation;
  // The name of the argument that it is, if it is one. Must outlive the process's streams.
  const char* argument = nullptr;
  at::ScalarType dtype = at::kByte;
  // Set where indices pick only some of the elements. See select_elements.
  const std::shared_ptr<runtime::Selection>* selection = nullptr;
};
using Accesses = c10::SmallVector<Access, 8>;

inline Access reads(const at::TensorBase& tensor, const char* argument = nullptr) {
  return Access::of(tensor, Access::Mode::kRead, argument);
}
// For what is overwritten without being read.
inline Access writes(const at::TensorBase& tensor, const char* argument = nullptr) {
  return Access::of(tensor, Access::Mode::kWrite, argument);
}
inline Access updates(const at::TensorBase& tensor, const char* argument = nullptr) {
  return Access::of(tensor, Access::Mode::kUpdate, argument);
}

}  // namespace anypu::npu
