// Operators that make tensors or change their metadata. They run on the caller and launch no kernel.

#include <ATen/EmptyTensor.h>
#include <ATen/core/ATen_fwd.h>
#include <ATen/native/Resize.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>

#include "npu/aten/registration.h"
#include "npu/device/allocator.h"
#include "npu/device/special_streams.h"
#include "npu/handles.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/library.h"
#include "npu/kernels/shapes_only.h"
#include "npu/rules/enforced_rules.h"

namespace anypu::npu {
namespace {

constexpr c10::DispatchKeySet kNpuKeys(c10::DispatchKey::PrivateUse1);

// Gives tensors a size and a device, and no memory.
struct NoMemoryAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t /*bytes*/) override {
    return {nullptr, npu_device(runtime::current_device())};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}
};
NoMemoryAllocator& no_memory = *new NoMemoryAllocator();

bool fills_fresh_memory() {
  return at::globalContext().deterministicAlgorithms() &&
         at::globalContext().deterministicFillUninitializedMemory();
}

template <typename Make>
at::Tensor make_tensor(std::optional<at::Layout> layout, std::optional<at::Device> device,
                       std::optional<bool> pin_memory, Make make) {
  TORCH_CHECK(c10::layout_or_default(layout) == at::kStrided, "npu tensors are dense");
  TORCH_CHECK(!c10::pinned_memory_or_default(pin_memory), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(kNpu));
  if (computing_shapes()) return make(&no_memory);
  at::Tensor tensor = make(&device_allocator());
  if (fills_fresh_memory()) at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                 std::optional<at::Device> device, std::optional<bool> pin_memory,
                 std::optional<at::MemoryFormat> format) {
  check_chip_can_create(c10::dtype_or_default(dtype), format);
  return make_tensor(layout, device, pin_memory, [&](c10::Allocator* allocator) {
    return at::detail::empty_generic(size, allocator, kNpuKeys, c10::dtype_or_default(dtype), format);
  });
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout> layout, std::optional<at::Device> device,
                         std::optional<bool> pin_memory) {
  check_chip_can_create(c10::dtype_or_default(dtype), std::nullopt);
  return make_tensor(layout, device, pin_memory, [&](c10::Allocator* allocator) {
    return at::detail::empty_strided_generic(size, stride, allocator, kNpuKeys, c10::dtype_or_default(dtype));
  });
}

// Forward-mode autograd's tensor of zeros, which needs no memory.
at::Tensor zero_tensor(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                       std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                       std::optional<bool> /*pin_memory*/) {
  const c10::DeviceGuard guard(device.value_or(kNpu));
  return at::detail::empty_generic(size, &no_memory, kNpuKeys.add(c10::DispatchKey::ZeroTensor),
                                   c10::dtype_or_default(dtype), std::nullopt);
}

void reshape_and_grow(const at::Tensor& self, c10::IntArrayRef size, at::OptionalIntArrayRef stride) {
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  const size_t offset = impl->storage_offset();
  const size_t bytes = stride ? at::detail::computeStorageNbytes(size, *stride, self.itemsize(), offset)
                              : at::detail::computeStorageNbytesContiguous(size, self.itemsize(), offset);
  const bool is_empty = std::ranges::count(size, 0) > 0;
  // Growing comes first, so that running out of memory leaves the tensor as it was.
  if (!is_empty && bytes > self.storage().nbytes() && !computing_shapes())
    resize_storage(self.storage(), bytes);
  if (stride) {
    impl->set_sizes_and_strides(size, *stride);
  } else if (self.sizes() != size) {
    impl->set_sizes_contiguous(size);
  }
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(size);
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format Preserve");
  const auto old_bytes = static_cast<int64_t>(self.storage().nbytes());
  if (self.sizes() != size || old_bytes == 0) reshape_and_grow(self, size, std::nullopt);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (fills_fresh_memory()) at::native::fill_resize_deterministic_(self, old_bytes);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the signature is PyTorch's.
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset, c10::IntArrayRef size,
                        c10::IntArrayRef stride) {
  at::native::checkSetStorage(self, std::move(storage), offset, size, stride);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  reshape_and_grow(self, size, stride.data() == nullptr ? std::nullopt : at::OptionalIntArrayRef(stride));
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  const c10::DeviceGuard guard(self.device());
  return set_storage(self, at::Storage(at::Storage::use_byte_size_t(), 0, &device_allocator(), true), 0, {0},
                     {});
}

at::Tensor& set_whole_storage(at::Tensor& self, at::Storage storage) {
  return at::native::set_(self, std::move(storage));
}

// Copying at once cannot be told from copying at the first write, which PyTorch would do behind the
// allocator's back.
at::Tensor lazy_clone(const at::Tensor& self) {
  const c10::DeviceGuard guard(self.device());
  const c10::Storage& storage = self.storage();
  c10::DataPtr copy = storage.data() == nullptr ? device_allocator().allocate(0)
                                                : device_allocator().clone(storage.data(), storage.nbytes());
  return tensor_over({c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(copy), &device_allocator(),
                      /*resizable=*/true},
                     TensorLayout::of(self), self.storage_offset());
}

void record_stream(at::Tensor& self, at::Stream stream) {
  if (stream.device_type() == kNpu) check_not_external(runtime_stream(stream), "aten::record_stream");
  device_allocator().recordStream(self.storage().data_ptr(), stream);
}

// PyTorch's list of dense back ends leaves ours out. Without this, `param.data = param.npu()` fails, and
// `model.npu()` makes new parameters, which unties shared weights and strands optimizers.
bool can_share_tensor_object(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) && (tensor.is_cpu() || tensor.is_privateuseone());
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

void register_storage_ops() {
  // Under both keys, as it replaces a composite that tensor subclasses never see either.
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    kernel_library("aten", key).impl("_has_compatible_shallow_copy_type", TORCH_FN(can_share_tensor_object));
  }
  // These keys' fallbacks would resolve the view into a copy, and then read a result that the operator lacks.
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    kernel_library("aten", key).impl("record_stream", torch::CppFunction::makeFallthrough());
  }
  kernel_library()
      .impl("empty.memory_format", TORCH_FN(empty))
      .impl("empty_strided", TORCH_FN(empty_strided))
      .impl("_efficientzerotensor", TORCH_FN(zero_tensor))
      .impl("resize_", TORCH_FN(resize))
      .impl("set_", TORCH_FN(set_empty))
      .impl("set_.source_Storage", TORCH_FN(set_whole_storage))
      .impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage))
      .impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_))
      .impl("is_set_to", TORCH_FN(at::native::is_set_to))
      .impl("_lazy_clone", TORCH_FN(lazy_clone))
      .impl("record_stream", TORCH_FN(record_stream))
      .impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl))
      .impl("view", TORCH_FN(at::native::view))
      .impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias))
      .impl("unfold", TORCH_FN(at::native::unfold))
      .impl("view_as_real", TORCH_FN(at::native::view_as_real))
      .impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
}

}  // namespace anypu::npu
