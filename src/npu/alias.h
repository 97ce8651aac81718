#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace anypu::npu {

// Everything about a dense tensor except where it lies.
struct Layout {
  static Layout of(const at::TensorBase& tensor);
  static Layout contiguous(c10::IntArrayRef sizes, at::ScalarType dtype);

  int64_t numel() const { return c10::multiply_integers(sizes); }
  // From the first element to just past the last.
  size_t span_bytes() const;
  // Strides that are never multiplied by anything but zero do not count.
  bool places_elements_like(const at::TensorBase& tensor) const;

  at::ScalarType dtype = at::kFloat;
  c10::DimVector sizes;
  c10::DimVector strides;
  bool conj = false;
  bool neg = false;
};

// A CPU storage over memory that it does not own.
c10::Storage borrow_storage(void* base, size_t bytes);

// A tensor on the storage's device.
at::Tensor tensor_over(c10::Storage storage, const Layout& layout, int64_t storage_offset);

// A CPU tensor over the same memory as an npu or CPU tensor. It does not keep that memory alive.
at::Tensor host_alias(const at::TensorBase& tensor);

// Throws if the tensor's storage was shrunk under it, as FSDP does, since a kernel would crash on it.
void check_within_storage(const at::TensorBase& tensor, const char* operation);

// Makes operators on this thread reach the CPU's kernels directly, whatever modes the launching code was in.
class KernelScope {
 public:
  // Inference tensors are cheaper to make, but users' kernels may not expect them.
  explicit KernelScope(bool inference = true);
  ~KernelScope();
  KernelScope(const KernelScope&) = delete;

 private:
  c10::AutogradState autograd_;
  c10::impl::LocalDispatchKeySet keys_;
  // A profiler should see the launch, not the operators inside the kernel.
  std::optional<at::DisableRecordFunctionGuard> unrecorded_;
};

}  // namespace anypu::npu
