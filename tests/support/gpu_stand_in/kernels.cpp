// Every CUDA kernel is the CPU's, or one in the `stand_in` namespace, run on the real addresses.
#include <cstring>
#include <set>

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "stand_in.h"

namespace stand_in {
namespace {

using at::Tensor;
using c10::DispatchKey;

constexpr c10::DispatchKeySet kCudaKeys(DispatchKey::CUDA);
const std::set<std::string> kLacking{"aten::histogram", "aten::_scaled_dot_product_flash_attention_for_cpu",
                                     "aten::_scaled_dot_product_flash_attention_for_cpu_backward"};
const std::set<std::string> kAlsoClaimed{"aten::copy_",        "aten::convolution",
                                         "aten::_convolution", "aten::convolution_backward",
                                         "aten::mode",         "aten::conj_physical_"};
const std::set<std::string> kMayBeOnHost{"indices", "scalars", "input_lengths", "target_lengths"};

size_t span_of(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
             std::optional<at::Device> device, std::optional<bool> /*pinned*/,
             std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator(), kCudaKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                     std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                     std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator(), kCudaKeys,
                                           c10::dtype_or_default(dtype));
}

void restride(const Tensor& tensor, c10::IntArrayRef size, c10::IntArrayRef stride) {
  const size_t bytes =
      at::detail::computeStorageNbytes(size, stride, tensor.itemsize(), tensor.storage_offset());
  const c10::Storage& storage = tensor.storage();
  if (bytes > storage.nbytes()) {
    const c10::DeviceGuard guard(tensor.device());
    finish(current_stream());
    c10::DataPtr grown = storage.allocator()->allocate(bytes);
    if (storage.nbytes() > 0)
      std::memcpy(real_address(grown.get()), real_address(storage.data()), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(grown));
    storage.set_nbytes(bytes);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
}

const Tensor& resize(const Tensor& self, c10::IntArrayRef size, std::optional<at::MemoryFormat> /*format*/) {
  if (self.sizes() != size) restride(self, size, c10::contiguous_strides(size));
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the signature is PyTorch's.
}

void map_tensors(c10::IValue& value, c10::function_ref<Tensor(const Tensor&)> function) {
  if (value.isTensor() && value.toTensor().defined()) value = function(value.toTensor());
  if (!value.isList()) return;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    c10::IValue element = list.get(i);
    map_tensors(element, function);
    list.set(i, element);
  }
  value = list;
}

class Kernel {
 public:
  Kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), arguments_(torch::jit::pop(stack, op.schema().arguments().size())) {}

  torch::jit::Stack run() {
    torch::jit::Stack values = arguments_;
    for (size_t i = 0; i < values.size(); ++i) to_host(op_.schema().arguments()[i], values[i]);
    const c10::DeviceGuard guard(device_.value());
    finish(current_stream());
    const auto own = c10::Dispatcher::singleton().findSchema(
        {"stand_in" + op_.schema().name().substr(4), op_.schema().overload_name()});
    for (size_t i = 0; i < values.size(); ++i) {
      if (op_.schema().arguments()[i].name() != "generator") continue;
      TORCH_CHECK(values[i].isNone(), "Expected a 'cuda' device type for generator");
      values[i] = at::globalContext().defaultGenerator(c10::kCUDA);
    }
    // Only a GPU's softmax widens its input itself.
    if (const auto widens = op_.schema().argumentIndexWithName("half_to_float");
        widens && values[*widens].toBool()) {
      values[0] = values[0].toTensor().to(at::kFloat);
      values[*widens] = false;
    }
    imitate_arithmetic(op_.schema(), values);
    own.value_or(op_).redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &values);

    for (const auto& [tensor, host] : written_) take_over(tensor, host);
    for (size_t i = 0; i < values.size(); ++i) to_device(op_.schema().returns()[i], values[i]);
    hold_back_writes();
    return values;
  }

 private:
  void to_host(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice()) {
      device_ = value.toDevice();
      value = c10::Device(c10::kCPU);
    }
    const bool copies = op_.schema().name() == "aten::copy_";
    map_tensors(value, [&](const Tensor& tensor) {
      if (tensor.is_cpu() && (copies || tensor.dim() == 0 || kMayBeOnHost.contains(argument.name())))
        return tensor;
      TORCH_CHECK(tensor.is_cuda() && (copies || device_.value_or(tensor.device()) == tensor.device()),
                  "Expected all tensors to be on the same device, but ", argument.name(), " of ",
                  op_.schema().name(), " is on ", tensor.device());
      device_ = tensor.device();
      const Tensor host = host_view(tensor);
      if (argument.alias_info() != nullptr && argument.alias_info()->isWrite())
        written_.emplace_back(tensor, host);
      return host;
    });
    // The memory-efficient kernel reads these two on the host.
    if (op_.schema().name().ends_with("efficient_attention_backward")) {
      const auto given = [&](const char* name) {
        return arguments_[op_.schema().argumentIndexWithName(name).value()];
      };
      TORCH_CHECK(given("dropout_p").toDouble() == 0 || (given("philox_seed").toTensor().is_cpu() &&
                                                         given("philox_offset").toTensor().is_cpu()),
                  "the host would read device memory");
    }
  }

  Tensor host_view(const Tensor& tensor) {
    Tensor& host = views_[tensor.unsafeGetTensorImpl()];
    if (host.defined()) return host;
    c10::Storage& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) {
      const void* address = tensor.storage().data();
      TORCH_CHECK(address == nullptr || real_address(address) != address,
                  "an illegal memory access: this is host memory");
      storage = c10::Storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                             c10::DataPtr(real_address(address), c10::kCPU), at::getCPUAllocator(), true);
    }
    host = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage),
                                                    c10::DispatchKeySet(DispatchKey::CPU), tensor.dtype());
    host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                      tensor.storage_offset());
    host._set_conj(tensor.is_conj());
    host._set_neg(tensor.is_neg());
    return host;
  }

  void take_over(const Tensor& tensor, const Tensor& host) {
    restride(tensor, host.sizes(), host.strides());
    tensor._set_conj(host.is_conj());
    tensor._set_neg(host.is_neg());
    if (host.numel() == 0) return;
    char* first = real_address(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
    const char* source =
        static_cast<const char*>(host.storage().data()) + host.storage_offset() * host.itemsize();
    if (first != source) std::memmove(first, source, span_of(host));
    if (host.is_non_overlapping_and_dense()) writes_.emplace_back(first, std::string(first, span_of(host)));
  }

  void to_device(const c10::Argument& result, c10::IValue& value) {
    if (op_.schema().name().ends_with("efficient_attention") && result.name().starts_with("philox")) return;
    for (size_t i = 0; result.alias_info() != nullptr && i < arguments_.size(); ++i) {
      const c10::AliasInfo* alias = op_.schema().arguments()[i].alias_info();
      if (alias == nullptr || *alias != *result.alias_info()) continue;
      value = arguments_[i];
      return;
    }
    map_tensors(value, [&](const Tensor& host) {
      if (host.layout() != at::kStrided || host.is_quantized()) return host;
      // Structured kernels and cuDNN's convolutions allocate past the dispatcher.
      const Tensor tensor =
          op_.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
                  op_.schema().name().find("convolution") != std::string::npos
              ? empty_strided(host.sizes(), host.strides(), host.scalar_type(), {}, device_, {})
              : at::empty_strided(host.sizes(), host.strides(), host.options().device(device_));
      take_over(tensor, host);
      return tensor;
    });
  }

  void hold_back_writes() {
    for (auto& [first, bytes] : writes_) {
      std::memset(first, 0xEE, bytes.size());
      defer(current_stream(), [first, bytes = std::move(bytes)] { bytes.copy(first, bytes.size()); });
    }
  }

  const c10::OperatorHandle& op_;
  const torch::jit::Stack arguments_;
  std::optional<c10::Device> device_;
  std::map<const void*, Tensor> views_;
  std::map<const void*, c10::Storage> storages_;
  std::vector<std::pair<Tensor, Tensor>> written_;
  std::vector<std::pair<char*, std::string>> writes_;
};

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto lock = lock_gpus();
  std::ranges::move(Kernel(op, *stack).run(), std::back_inserter(*stack));
}

bool takes_generic_kernel(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (!name.starts_with("aten::") || op.hasKernelForDispatchKey(DispatchKey::CUDA) || kLacking.contains(name))
    return false;
  return op.hasKernelForDispatchKey(DispatchKey::CPU) ||
         ((kAlsoClaimed.contains(name) || name.starts_with("aten::_foreach_")) &&
          !op.schema().overload_name().ends_with("out")) ||
         c10::Dispatcher::singleton().findSchema({"stand_in" + name.substr(4), op.schema().overload_name()});
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("resize_", resize)
      .impl("as_strided", at::native::as_strided_tensorimpl)
      .impl("view", at::native::view)
      .impl("_reshape_alias", at::native::_reshape_alias)
      .impl("unfold", at::native::unfold)
      .impl("view_as_real", at::native::view_as_real)
      .impl("view_as_complex", at::native::view_as_complex);
  define_gpu_operators();
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && takes_generic_kernel(*op))
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  }
}

}  // namespace
}  // namespace stand_in
