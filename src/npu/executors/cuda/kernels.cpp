#include "npu/executors/cuda/kernels.h"

#include <mutex>

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/DeviceGuard.h>

#include "npu/executors/cuda/gpus.h"
#include "npu/handles.h"
#include "npu/kernels/executor.h"
#include "npu/kernels/lending.h"
#include "npu/kernels/library.h"

namespace anypu::npu::gpu {
namespace {

using at::Tensor;
using torch::jit::Stack;

// A GPU's allocator cannot be replaced from outside, so its tensors are made here instead. PyTorch reserves
// this key for intercepting their construction, and does not use it.
constexpr c10::DispatchKey kLendingKey = c10::DispatchKey::DeferredInit;

bool is_dense_on_gpu(std::optional<at::Layout> layout, std::optional<at::Device> device,
                     std::optional<at::ScalarType> dtype) {
  return device && device->type() == kGpu && c10::layout_or_default(layout) == at::kStrided &&
         !at::isQIntType(c10::dtype_or_default(dtype));
}

Tensor lent_empty(c10::DispatchKeySet keys, c10::SymIntArrayRef size, std::optional<at::ScalarType> dtype,
                  std::optional<at::Layout> layout, std::optional<at::Device> device,
                  std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  if (!is_dense_on_gpu(layout, device, dtype)) {
    return at::_ops::empty_memory_format::redispatch(keys.remove(kLendingKey), size, dtype, layout, device,
                                                     pinned, format);
  }
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(size), &lending_allocator(),
                                   c10::DispatchKeySet(kGpuKey), c10::dtype_or_default(dtype), format);
}

Tensor lent_empty_strided(c10::DispatchKeySet keys, c10::SymIntArrayRef size, c10::SymIntArrayRef stride,
                          std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                          std::optional<at::Device> device, std::optional<bool> pinned) {
  if (!is_dense_on_gpu(layout, device, dtype)) {
    return at::_ops::empty_strided::redispatch(keys.remove(kLendingKey), size, stride, dtype, layout, device,
                                               pinned);
  }
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(C10_AS_INTARRAYREF_SLOW(size), C10_AS_INTARRAYREF_SLOW(stride),
                                           &lending_allocator(), c10::DispatchKeySet(kGpuKey),
                                           c10::dtype_or_default(dtype));
}

void replace_tensors(c10::IValue& value, c10::function_ref<Tensor(const Tensor&)> replacement) {
  if (value.isTensor() && value.toTensor().defined()) value = replacement(value.toTensor());
  if (!value.isList() || std::ranges::none_of(value.toListRef(), &c10::IValue::isTensor)) return;
  c10::impl::GenericList list(value.toList().elementType());
  for (c10::IValue element : value.toListRef()) {
    replace_tensors(element, replacement);
    list.push_back(std::move(element));
  }
  value = list;
}

void call_cpu_kernel(const OperatorInfo& info, Stack& stack, RandomDraw draw) {
  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t i = 0; i < stack.size(); ++i) {
    if (stack[i].isDevice()) stack[i] = c10::Device(c10::kCPU);
    replace_tensors(stack[i], [&](const Tensor& alias) {
      Tensor copy = alias.cpu();
      if (info.writes(i, stack)) written.emplace_back(alias, copy);
      return copy;
    });
  }
  if (info.generator_argument >= 0) stack[info.generator_argument] = host_generator_for(draw);
  info.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  for (const auto& [alias, copy] : written) alias.resize_(copy.sizes()).copy_(copy);
}

// Some kernels take no generator, so all of them use the GPU's default one, in turn.
std::unique_lock<std::mutex> seed_default_generator(RandomDraw draw) {
  static std::mutex turn;
  std::unique_lock lock(turn);
  at::Generator generator = at::globalContext().defaultGenerator(current_device());
  const std::lock_guard own(generator.mutex());
  generator.set_current_seed(seed_for(draw));
  return lock;
}

// Its forward returns the seed and the offset on the host, and it reads them there if it drops anything.
void return_seed_to_host(const OperatorInfo& info, Stack& stack) {
  if (info.name != "aten::_scaled_dot_product_efficient_attention_backward") return;
  const auto argument = [&](const char* name) -> c10::IValue& {
    return stack[info.schema.argumentIndexWithName(name).value()];
  };
  if (argument("dropout_p").toDouble() == 0) return;
  for (const char* name : {"philox_seed", "philox_offset"}) argument(name) = argument(name).toTensor().cpu();
}

// Inductor keeps the padding between a mask's rows only for CUDA tensors, and these kernels need it.
void align_attention_mask(const OperatorInfo& info, Stack& stack) {
  constexpr int64_t kAlignment = 8;
  if (!info.name.starts_with("aten::_scaled_dot_product_efficient_attention")) return;
  c10::IValue& argument = stack[info.schema.argumentIndexWithName("attn_bias").value()];
  if (!argument.isTensor() || !argument.toTensor().defined()) return;
  const Tensor mask = argument.toTensor();
  const auto is_aligned = [](int64_t stride) { return stride % kAlignment == 0; };
  if (mask.stride(-1) == 1 && std::ranges::all_of(mask.strides().slice(0, mask.dim() - 1), is_aligned))
    return;
  argument = at::constant_pad_nd(mask, {0, -mask.size(-1) & (kAlignment - 1)})
                 .contiguous()
                 .narrow(-1, 0, mask.size(-1));
}

void call_gpu_kernel(const OperatorInfo& info, Stack& stack, RandomDraw draw) {
  align_attention_mask(info, stack);
  return_seed_to_host(info, stack);
  const auto turn = info.draws(stack) ? seed_default_generator(draw) : std::unique_lock<std::mutex>();
  // A structured kernel allocates past the dispatcher. Its composite twin does not.
  if (info.has_faithful_twin && std::ranges::count(info.returned_argument, -1) > 0) {
    return info.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, stack);
  }
  info.op.redispatchBoxed(c10::DispatchKeySet(kGpuKey), &stack);
}

bool is_integral(const c10::IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), is_integral);
  return value.isTensor() && value.toTensor().defined() &&
         at::isIntegralType(value.toTensor().scalar_type(), /*includeBool=*/true);
}

// CUDA multiplies, convolves and pools only floating types. It says so before it has computed anything.
void call_gpu_kernel_if_it_takes_integers(const OperatorInfo& info, Stack& stack, RandomDraw draw) {
  const Stack arguments = stack;
  try {
    call_gpu_kernel(info, stack, draw);
  } catch (const c10::Error& error) {
    const bool lacks_dtype = error.msg().find("not implemented for") != std::string::npos;
    if (!lacks_dtype || !info.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) throw;
    stack = arguments;
    call_cpu_kernel(info, stack, draw);
  }
}

Tensor moved_to_gpu(const Tensor& result) {
  if (!result.is_cpu() || result.layout() != at::kStrided || result.is_quantized()) return result;
  // Filling does not wait for the stream, as a copy would.
  return result.dim() == 0 ? at::scalar_tensor(result.item(), result.options().device(current_device()))
                           : result.to(current_device());
}

}  // namespace

void register_lent_tensors() {
  kernel_library("_", kLendingKey).fallback(torch::CppFunction::makeFallthrough());
  kernel_library("aten", kLendingKey)
      .impl("empty.memory_format", TORCH_FN(lent_empty))
      .impl("empty_strided", TORCH_FN(lent_empty_strided));
}

void call_kernel(const OperatorInfo& info, Stack& stack, RandomDraw draw) {
  const c10::impl::IncludeDispatchKeyGuard lending(kLendingKey);
  const bool on_cpu_alone = info.op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
                            !info.op.hasComputedKernelForDispatchKey(kGpuKey);
  if (on_cpu_alone) {
    call_cpu_kernel(info, stack, draw);
  } else if (std::ranges::any_of(stack, is_integral)) {
    call_gpu_kernel_if_it_takes_integers(info, stack, draw);
  } else {
    call_gpu_kernel(info, stack, draw);
  }
  for (size_t i = 0; i < stack.size(); ++i) {
    if (info.returned_argument[i] < 0) replace_tensors(stack[i], moved_to_gpu);
  }
}

}  // namespace anypu::npu::gpu
