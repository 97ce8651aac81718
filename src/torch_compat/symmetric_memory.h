#pragma once

#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include "torch_compat/torch_version.h"

#if ANYPU_TORCH_AT_LEAST(2, 8)
#include <torch/csrc/distributed/c10d/symm_mem/SymmetricMemory.hpp>
#else
#include <torch/csrc/distributed/c10d/SymmetricMemory.hpp>
#endif

namespace anypu::torch_compat {

// For memory without signal pads. What later releases derive from the pointers throws as they do.
struct SymmetricMemory : c10d::symmetric_memory::SymmetricMemory {
#if !ANYPU_TORCH_AT_LEAST(2, 10)
  size_t get_signal_pad_size() override { return get_signal_pad_ptrs().size(); }
#endif
#if !ANYPU_TORCH_AT_LEAST(2, 9)
  virtual size_t get_offset() = 0;
  virtual c10::Device get_device() = 0;
  at::Tensor get_buffer(int rank, c10::IntArrayRef sizes, c10::ScalarType dtype, int64_t offset) override {
    const auto item = static_cast<int64_t>(c10::elementSize(dtype));
    TORCH_CHECK(offset >= 0 && (offset + c10::multiply_integers(sizes)) * item <=
                                   static_cast<int64_t>(get_buffer_size()),
                "get_buffer: the requested size exceeds the allocated size");
    return at::for_blob(static_cast<char*>(get_buffer_ptrs().at(rank)) + offset * item, sizes)
        .options(at::device(get_device()).dtype(dtype))
        .target_device(get_device())
        .make_tensor();
  }
  at::Tensor get_signal_pad(int /*rank*/, c10::IntArrayRef /*sizes*/,
                            std::optional<c10::ScalarType> /*dtype*/, int64_t /*offset*/) override {
    get_signal_pad_ptrs();
    TORCH_INTERNAL_ASSERT(false);
  }
#endif
};

struct SymmetricMemoryAllocator : c10d::symmetric_memory::SymmetricMemoryAllocator {
#if !ANYPU_TORCH_AT_LEAST(2, 9)
  virtual c10::DeviceType supported_device_type() = 0;
  virtual std::string name() = 0;
#endif
};

}  // namespace anypu::torch_compat
