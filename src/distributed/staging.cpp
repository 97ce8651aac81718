#include "distributed/staging.h"

#include <bit>

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>

#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"

namespace anypu::distributed {
namespace {

c10::Storage host_storage(size_t bytes, bool for_gpu) {
  c10::Allocator* allocator = for_gpu ? npu::executor().host_allocator() : at::getCPUAllocator();
  return {c10::Storage::use_byte_size_t(), static_cast<int64_t>(bytes), allocator};
}

}  // namespace

c10::Storage StagingBuffers::get(size_t index, size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (index >= buffers_.size()) buffers_.resize(index + 1);
  c10::Storage& buffer = buffers_[index];
  if (!buffer || buffer.nbytes() < bytes) buffer = host_storage(std::bit_ceil(bytes), /*for_gpu=*/true);
  return buffer;
}

void* Staging::add(at::Tensor tensor, bool reads, bool writes, StagingBuffers* buffers) {
  // Pinning needs a context, which would otherwise be made on the first GPU.
  const c10::OptionalDeviceGuard guard(tensor.device());
  const bool for_gpu = !tensor.is_cpu();
  c10::Storage memory = for_gpu && buffers != nullptr ? buffers->get(entries_.size(), tensor.nbytes())
                                                      : host_storage(tensor.nbytes(), for_gpu);
  at::Tensor stand_in = npu::tensor_over(
      std::move(memory), npu::TensorLayout::contiguous(tensor.sizes(), tensor.scalar_type()), 0);
  return entries_.emplace_back(Entry{std::move(tensor), std::move(stand_in), reads, writes})
      .stand_in.mutable_data_ptr();
}

void Staging::load() const {
  for (const Entry& entry : entries_) {
    const npu::KernelScope scope;
    if (entry.reads) entry.stand_in.copy_(entry.tensor);
  }
}

void Staging::store() const {
  for (const Entry& entry : entries_) {
    const npu::KernelScope scope;
    if (entry.writes) entry.tensor.copy_(entry.stand_in);
  }
}

}  // namespace anypu::distributed
