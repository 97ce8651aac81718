// Copies to, from and between devices, ordered as CUDA's are.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_ops.h>

#include "enable/enable.h"
#include "npu/device/pinned_memory.h"
#include "npu/errors.h"
#include "npu/executors/cuda/gpus.h"
#include "npu/kernels/alias.h"
#include "npu/launch/launch.h"
#include "npu/planner/planner.h"
#include "npu/planner/registration.h"
#include "npu/planner/run_operator.h"

namespace anypu::npu {
namespace {

constexpr const char* kCopyName = "aten::copy_";

void copy_aliases(const at::Tensor& to, const at::Tensor& from) {
  const KernelScope scope;
  // A GPU has read pageable memory when the call returns. A download must have arrived before the next task.
  to.copy_(from, /*non_blocking=*/!to.is_cpu());
  // Between two GPUs, PyTorch may end the copy with a kernel on the receiving one.
  if (to.is_cuda() && from.is_cuda() && to.device() != from.device()) gpu::finish_work_on(to.device());
}

void queue_copy(const runtime::Stream& stream, const at::Tensor& to, const at::Tensor& from) {
  launch(torch_stream(stream), kCopyName, {writes(to), reads(from)},
         [to = alias_of(to), from = alias_of(from)] { copy_aliases(to, from); });
  if (runtime::Runtime::operators_block() && stream.capture() == nullptr) stream.synchronize();
}

// The values go elsewhere first, so that NumPy cannot see them before the host has waited for them.
void queue_watched_download(const runtime::Stream& stream, const at::Tensor& to, const at::Tensor& from) {
  const Layout layout = Layout::of(to);
  const std::shared_ptr<char[]> staged = std::make_unique_for_overwrite<char[]>(layout.span_bytes());
  const at::Tensor stand_in =
      tensor_over(borrow_storage(staged.get(), layout.span_bytes(), c10::kCPU), layout, 0);
  launch(torch_stream(stream), kCopyName, {writes(to), reads(from)},
         [staged, stand_in, from = alias_of(from)] { copy_aliases(stand_in, from); });
  stream.sanitizer()->hold_back_download(stream, writes(to).as_use().region, staged);
}

// The copy runs on the source's stream, between the earlier and the later work of the destination's.
void copy_between_devices(const at::Tensor& to, const at::Tensor& from) {
  const runtime::Stream& source = runtime::current_stream(from.device().index());
  const runtime::Stream& destination = runtime::current_stream(to.device().index());
  source.wait_stream(destination);
  queue_copy(source, to, from);
  destination.wait_stream(source);
}

void copy_with_host(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const bool upload = from.is_cpu();
  const void* host_memory = (upload ? from : to).storage().data();
  const runtime::Stream& stream = runtime::current_stream((upload ? to : from).device().index());

  if (non_blocking && is_pinned(host_memory)) {
    const bool watched = !upload && stream.sanitizer() != nullptr && stream.capture() == nullptr &&
                         !runtime::Runtime::operators_block();
    (watched ? queue_watched_download : queue_copy)(stream, to, from);
    runtime::Runtime::get().pinned_allocator().record_transfer(host_memory, stream);
  } else if (non_blocking && upload && !runtime::Runtime::operators_block()) {
    // Pageable memory is staged, so the caller may reuse it at once.
    const KernelScope scope;
    launch(torch_stream(stream), kCopyName, {writes(to)},
           [to = alias_of(to), staged = alias_of(from).clone()] { copy_aliases(to, staged); });
  } else {
    launch_and_wait(stream, kCopyName, {writes(to), reads(from)},
                    [&] { copy_aliases(alias_of(to), alias_of(from)); });
  }
}

void copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  const at::Tensor& to = arguments[0].toTensor();
  const at::Tensor& from = arguments[1].toTensor();
  TORCH_CHECK(!to._is_zerotensor(),
              "ZeroTensors are immutable. Please materialize the tensor using `.clone()`");
  if (from._is_zerotensor()) {
    to.zero_();
  } else if (to.device() == from.device() || computing_shapes()) {
    static const OperatorInfo& info = operator_info(op);
    if (!to.is_same(from)) return run_operator(info, *stack);
  } else {
    TORCH_CHECK((to.is_cpu() || to.is_privateuseone()) && (from.is_cpu() || from.is_privateuseone()),
                "Cannot copy from ", from.device(), " to ", to.device(), ops_error(ErrorCode::kNotSupported));
    at::assert_no_internal_overlap(to);
    TORCH_CHECK(at::infer_size_dimvector(to.sizes(), from.sizes()) == to.sizes(), "output with shape ",
                to.sizes(), " doesn't match the broadcast shape ", from.sizes());
    check_within_storage(to, kCopyName);
    check_within_storage(from, kCopyName);
    if (to.numel() > 0 && (to.is_cpu() || from.is_cpu())) {
      copy_with_host(to, from, arguments[2].toBool());
    } else if (to.numel() > 0) {
      copy_between_devices(to, from);
    }
  }
  torch::jit::drop(*stack, 2);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  return to.copy_(from, non_blocking);
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return to.resize_(from.sizes()).copy_(from);
}

at::Scalar read_scalar(const at::Tensor& self) {
  constexpr const char* kName = "aten::item";
  check_within_storage(self, kName);
  at::Scalar value;
  launch_and_wait(runtime::current_stream(self.device().index()), kName, {reads(self)}, [&] {
    const KernelScope scope;
    value = at::_ops::_local_scalar_dense::call(alias_of(self));
  });
  return value;
}

const OnEnable kRegisterCopies([] {
  kernel_library()
      .impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>())
      .impl("_copy_from", TORCH_FN(copy_from))
      .impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize))
      .impl("_local_scalar_dense", TORCH_FN(read_scalar));
});

}  // namespace
}  // namespace anypu::npu
