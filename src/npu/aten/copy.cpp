// Copies to, from and between devices, ordered as CUDA's are.

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_local_scalar_dense_ops.h>

#include "npu/aten/registration.h"
#include "npu/device/pinned_memory.h"
#include "npu/dry/footprint.h"
#include "npu/errors.h"
#include "npu/findings/capture_rules.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"
#include "npu/kernels/library.h"
#include "npu/kernels/shapes_only.h"
#include "npu/launch/launch.h"
#include "npu/launch/recording.h"
#include "npu/planner/run_operator.h"
#include "npu/rules/format_rules.h"

namespace anypu::npu {
namespace {

constexpr const char* kCopyName = "aten::copy_";

// Both are aliases, or CPU tensors that nothing else can change.
auto copying(at::Tensor to, at::Tensor from, std::shared_ptr<const void> kept = nullptr) {
  return FunctionWork([to = std::move(to), from = std::move(from), kept = std::move(kept)] {
    const KernelScope scope;
    executor().copy(to, from);
  });
}

void launch_copy(const runtime::Stream& stream, c10::ArrayRef<Access> accesses, Work&& work,
                 LaunchKind kind = LaunchKind::kCopy) {
  launch(stream, {.name = kCopyName, .kind = kind, .accesses = accesses, .work = std::move(work)});
}

void queue_copy(const runtime::Stream& stream, const at::Tensor& to, const at::Tensor& from) {
  launch_copy(stream, {writes(to), reads(from)}, copying(alias_of(to), alias_of(from)));
}

// The values go elsewhere first, so that NumPy cannot see them before the host has waited for them.
void queue_watched_download(const runtime::Stream& stream, const at::Tensor& to, const at::Tensor& from) {
  const TensorLayout layout = TensorLayout::of(to);
  const std::shared_ptr<char[]> staged = std::make_unique_for_overwrite<char[]>(layout.span_bytes());
  const at::Tensor staging =
      tensor_over(borrow_storage(staged.get(), layout.span_bytes(), c10::kCPU), layout, 0);
  launch_copy(stream, {writes(to), reads(from)}, copying(staging, alias_of(from), staged));
  runtime::Runtime::sanitizer()->hold_back_download(stream, writes(to).as_use().region, staged);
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
  const bool has_values = !is_dry_run() || can_hold_values(from.scalar_type(), from.nbytes());

  if (non_blocking && is_pinned(host_memory)) {
    const Recording* recording = Recording::of(stream);
    const bool watched = !upload && !is_dry_run() && stream.observer() != nullptr && recording == nullptr &&
                         !launches_block(stream);
    (watched ? queue_watched_download : queue_copy)(stream, to, from);
    runtime::PinnedAllocator& pinned = runtime::Runtime::get().pinned_allocator();
    pinned.record_transfer(host_memory, stream);
    if (recording != nullptr) pinned.keep_for(host_memory, recording->lifetime());
  } else if (non_blocking && upload) {
    check_unpinned_copy(stream, kCopyName, /*blocking=*/false);
    if (!has_values) return queue_copy(stream, to, from);
    // Pageable memory is staged, so the caller may reuse it at once.
    const KernelScope scope;
    launch_copy(stream, {writes(to)}, copying(alias_of(to), alias_of(from).clone()));
  } else {
    check_unpinned_copy(stream, kCopyName, /*blocking=*/true);
    launch_copy(stream, {writes(to), reads(from)}, copying(alias_of(to), alias_of(from)),
                LaunchKind::kHostRead);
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
    if (formats_matter()) check_formats(op.schema(), arguments);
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
  // It stays so only in a dry run.
  at::Scalar value = made_up_value(self.scalar_type());
  FunctionWork read([&] {
    const KernelScope scope;
    value = at::_ops::_local_scalar_dense::call(alias_of(self));
  });
  const runtime::Stream& stream = runtime::current_stream(self.device().index());
  check_unpinned_copy(stream, kName, /*blocking=*/true);
  launch(stream,
         {.name = kName, .kind = LaunchKind::kHostRead, .accesses = {reads(self)}, .work = std::move(read)});
  return value;
}

}  // namespace

void register_copies() {
  kernel_library()
      .impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>())
      .impl("_copy_from", TORCH_FN(copy_from))
      .impl("_copy_from_and_resize", TORCH_FN(copy_from_and_resize))
      .impl("_local_scalar_dense", TORCH_FN(read_scalar));
}

}  // namespace anypu::npu
