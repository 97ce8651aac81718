#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace anypu::npu {

// Everything about a dense tensor except where it lies.
struct TensorLayout {
  static TensorLayout of(const at::TensorBase& tensor);
  // As empty_like lays it out.
  static TensorLayout like(const at::TensorBase& tensor, at::ScalarType dtype);
  static TensorLayout contiguous(c10::IntArrayRef sizes, at::ScalarType dtype);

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

// A storage of the CPU or a GPU, over memory that it does not own.
c10::Storage borrow_storage(void* base, size_t bytes, c10::Device device);

// A tensor on the storage's device.
at::Tensor tensor_over(c10::Storage storage, const TensorLayout& layout, int64_t storage_offset);

// A tensor that kernels take, over the same memory as an npu or CPU tensor. It does not keep that memory
// alive.
at::Tensor alias_of(const at::TensorBase& tensor);
// One that does, for code that may keep it.
at::Tensor owning_alias_of(const at::TensorBase& tensor);
// An alias of plain bytes, of a device or of the host.
at::Tensor alias_of_bytes(const void* first, size_t count);

// Throws if the tensor's storage was shrunk under it, as FSDP does, since a kernel would crash on it.
void check_within_storage(const at::TensorBase& tensor, const char* operation);

// torch.set_flush_denormal is a mode of the calling thread, and means nothing to a device.
bool flushes_denormals();

// Makes operators on this thread reach the executor's kernels directly, whatever modes the launching code was
// in.
class KernelScope {
 public:
  // Inference tensors are cheaper to make, but users' kernels may not expect them.
  explicit KernelScope(bool inference = true);
  ~KernelScope();
  KernelScope(const KernelScope&) = delete;

  static bool is_entered();

 private:
  c10::AutogradState autograd_;
  c10::impl::LocalDispatchKeySet keys_;
  bool flushed_;
  // A profiler should see the launch, not the operators inside the kernel.
  std::optional<at::DisableRecordFunctionGuard> unrecorded_;
};

}  // namespace anypu::npu
