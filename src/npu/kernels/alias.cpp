#include "npu/kernels/alias.h"

#include <limits>

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/strides.h>

#include "npu/errors.h"
#include "npu/handles.h"
#include "npu/kernels/executor.h"
#include "npu/kernels/lending.h"

namespace anypu::npu {

bool flushes_denormals() {
#ifdef __SSE__
  constexpr unsigned kFlushToZero = 0x8000;
  return (__builtin_ia32_stmxcsr() & kFlushToZero) != 0;
#else
  const volatile float smallest = std::numeric_limits<float>::min();
  return smallest / 2 == 0;
#endif
}

TensorLayout TensorLayout::of(const at::TensorBase& tensor) {
  return {tensor.scalar_type(), c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()),
          tensor.is_conj(), tensor.is_neg()};
}

TensorLayout TensorLayout::contiguous(c10::IntArrayRef sizes, at::ScalarType dtype) {
  return {dtype, c10::DimVector(sizes), c10::contiguous_strides(sizes)};
}

TensorLayout TensorLayout::like(const at::TensorBase& tensor, at::ScalarType dtype) {
  return {dtype, c10::DimVector(tensor.sizes()),
          tensor.is_non_overlapping_and_dense()
              ? c10::DimVector(tensor.strides())
              : c10::DimVector(at::infer_dense_strides(tensor.sizes(), tensor.strides()))};
}

size_t TensorLayout::span_bytes() const {
  return at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
}

bool TensorLayout::places_elements_like(const at::TensorBase& tensor) const {
  if (tensor.sizes() != sizes || tensor.is_conj() != conj || tensor.is_neg() != neg) return false;
  const c10::IntArrayRef other = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] != other[dim]) return tensor.numel() == 0;
  }
  return true;
}

c10::Storage borrow_storage(void* base, size_t bytes, c10::Device device) {
  c10::Allocator* allocator = device.is_cpu() ? c10::GetCPUAllocator() : &lending_allocator();
  return {c10::Storage::use_byte_size_t(), bytes, c10::DataPtr(base, device), allocator,
          /*resizable=*/true};
}

at::Tensor tensor_over(c10::Storage storage, const TensorLayout& layout, int64_t storage_offset) {
  const c10::DeviceType type = storage.device_type();
  const auto key = type == c10::kCPU    ? c10::DispatchKey::CPU
                   : type == kGpu       ? kGpuKey
                   : type == c10::kMeta ? c10::DispatchKey::Meta
                                        : c10::DispatchKey::PrivateUse1;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key),
                                                               c10::scalarTypeToTypeMeta(layout.dtype));
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(layout.sizes, layout.strides, storage_offset);
  if (layout.conj) impl->_set_conj(true);
  if (layout.neg) impl->_set_neg(true);
  return tensor;
}

at::Tensor alias_of(const at::TensorBase& tensor) {
  const c10::Storage& storage = tensor.storage();
  const c10::Device device = tensor.is_privateuseone() ? kernel_device(tensor.device().index()) : c10::kCPU;
  return tensor_over(borrow_storage(storage.mutable_data(), storage.nbytes(), device),
                     TensorLayout::of(tensor), tensor.storage_offset());
}

at::Tensor owning_alias_of(const at::TensorBase& tensor) {
  at::Tensor alias = alias_of(tensor);
  const auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  alias.storage().set_data_ptr_noswap(
      {alias.storage().mutable_data(), new c10::Storage(tensor.storage()), release, alias.device()});
  return alias;
}

at::Tensor alias_of_bytes(const void* first, size_t count) {
  c10::Device device = c10::kCPU;
  for (int index = 0; !executor().abilities.memory_is_on_host && index < runtime::Runtime::device_count();
       ++index) {
    if (runtime_device(index).allocator().owns(first)) device = kernel_device(index);
  }
  return tensor_over(borrow_storage(const_cast<void*>(first), count, device),
                     TensorLayout::contiguous(static_cast<int64_t>(count), at::kByte), 0);
}

void check_within_storage(const at::TensorBase& tensor, const char* operation) {
  if (tensor.numel() == 0) return;
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  const c10::Storage& storage = tensor.storage();
  const size_t bytes = storage.data() == nullptr ? 0 : storage.nbytes();
  TORCH_CHECK((last + 1) * tensor.itemsize() <= bytes, operation, ": a tensor of size ", sizes,
              " reaches past its storage of ", bytes, " bytes. Was the storage resized or freed?",
              ops_error(ErrorCode::kPointer));
}

namespace {
constinit thread_local int kernel_scopes = 0;
}  // namespace

bool KernelScope::is_entered() { return kernel_scopes > 0; }

KernelScope::KernelScope(bool inference)
    : autograd_(c10::AutogradState::get_tls_state()),
      keys_(c10::impl::tls_local_dispatch_key_set()),
      flushed_(flushes_denormals()) {
  ++kernel_scopes;
  if (flushed_) at::globalContext().setFlushDenormal(false);
  c10::AutogradState::set_tls_state({/*grad_mode=*/false, inference, /*fw_grad_mode=*/false,
                                     /*multithreading_enabled=*/false});
  if (at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) unrecorded_.emplace();
  c10::impl::PODLocalDispatchKeySet plain{};
  plain.set_included(c10::DispatchKeySet(c10::DispatchKey::BackendSelect));
  plain.set_excluded(c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  c10::impl::_force_tls_local_dispatch_key_set(plain);
}

KernelScope::~KernelScope() {
  --kernel_scopes;
  if (flushed_) at::globalContext().setFlushDenormal(true);
  c10::AutogradState::set_tls_state(autograd_);
  c10::impl::_force_tls_local_dispatch_key_set(keys_);
}

}  // namespace anypu::npu
