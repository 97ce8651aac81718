#include "npu/planner/run_operator.h"

#include <ATen/native/Resize.h>

#include "npu/device/allocator.h"
#include "npu/dry/observer.h"
#include "npu/kernels/shapes_only.h"
#include "npu/launch/launch.h"
#include "npu/planner/indexed_access.h"
#include "npu/planner/planner.h"
#include "npu/rules/format_rules.h"

namespace anypu::npu {
namespace {

using Outputs = c10::SmallVector<at::Tensor, 4>;

void resize_as_planned(const at::Tensor& tensor, const TensorLayout& layout, bool kernel_has_warned) {
  if (!kernel_has_warned) at::native::resize_output_check(tensor, layout.sizes);
  const size_t span = layout.span_bytes();
  const size_t needed = span == 0 ? 0 : tensor.storage_offset() * tensor.itemsize() + span;
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes, layout.strides);
  if (tensor.is_conj() != layout.conj) tensor._set_conj(layout.conj);
}

Outputs allocate_outputs(const Plan& plan, const runtime::Stream& stream) {
  Outputs outputs;
  for (const Plan::Output& output : plan.outputs) {
    c10::Storage storage(c10::Storage::use_byte_size_t(), output.storage_bytes,
                         allocate_on(stream, output.storage_bytes, /*blank=*/false), &device_allocator(),
                         /*resizable=*/true);
    outputs.push_back(tensor_over(std::move(storage), output.layout, output.storage_offset));
  }
  return outputs;
}

void replace_arguments_with_results(const Plan& plan, Outputs& outputs, torch::jit::Stack& stack) {
  const size_t count = plan.info.arguments.size();
  const size_t first = stack.size() - count;
  if (plan.results.size() == 1 && plan.results[0].kind == Plan::Result::Kind::kTensor) {
    torch::jit::drop(stack, count);
    stack.emplace_back(std::move(outputs[0]));
    return;
  }
  c10::SmallVector<c10::IValue, 4> values;
  for (const Plan::Result& result : plan.results) {
    switch (result.kind) {
      case Plan::Result::Kind::kArgument:
        values.push_back(stack[first + result.index]);
        break;
      case Plan::Result::Kind::kTensor:
        values.emplace_back(std::move(outputs[result.index]));
        break;
      case Plan::Result::Kind::kTensorList:
        values.emplace_back(at::TensorList(outputs).slice(result.index, result.count));
        break;
      case Plan::Result::Kind::kValue:
        values.push_back(result.value);
    }
  }
  torch::jit::drop(stack, count);
  stack.insert(stack.end(), std::make_move_iterator(values.begin()), std::make_move_iterator(values.end()));
}

// The `out=` call that ends a shape function has only to hand back its outputs.
void return_written_arguments(const OperatorInfo& info, torch::jit::Stack& stack) {
  const auto arguments = torch::jit::pop(stack, info.arguments.size());
  for (const int argument : info.returned_argument) {
    TORCH_INTERNAL_ASSERT(argument >= 0, "a shape function called ", info.name);
    stack.push_back(arguments[argument]);
  }
}

}  // namespace

void run_operator(const OperatorInfo& info, torch::jit::Stack& stack) {
  if (computing_shapes()) return return_written_arguments(info, stack);
  const Invocation invocation(info, torch::jit::last(stack, info.arguments.size()));
  if (info.is_foreach && invocation.stray != nullptr) {
    // Lists may span devices, which PyTorch's own loop over the tensors handles.
    return info.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, stack);
  }
  invocation.check_devices();
  for (const Operand& operand : invocation.operands) check_within_storage(*operand.tensor, info.name.c_str());
  const runtime::Stream& stream = runtime::current_stream(invocation.device);
  std::optional<int> format;
  if (formats_matter()) [[unlikely]] {
    check_formats(info.schema, torch::jit::last(stack, info.arguments.size()));
    format = format_of_result(info.schema, torch::jit::last(stack, info.arguments.size()));
  }

  Planned planned = plan_for(invocation, stream);
  const Plan& plan = *planned.plan;
  for (size_t i = 0; i < plan.slots.size(); ++i) {
    const at::Tensor& tensor = *invocation.operands[i].tensor;
    if (plan.slots[i].resized) resize_as_planned(tensor, plan.slots[i].layout, planned.results.has_value());
    // Autograd leaves this to the kernel of an in-place foreach operator.
    if (info.is_foreach && plan.slots[i].written) tensor.unsafeGetTensorImpl()->bump_version();
  }

  Outputs outputs = allocate_outputs(plan, stream);
  KernelCall call(planned.plan, invocation);
  Accesses accesses = invocation.accesses();
  const IndexedAccess indexed(invocation, stream, accesses);
  for (const at::Tensor& output : outputs) {
    call.add_output(output.storage().mutable_data());
    accesses.push_back(writes(output));
  }
  const bool has_run = planned.results.has_value();
  if (has_run) call.adopt(std::move(*planned.results));
  launch(stream, {.name = info.name.c_str(),
                  .kind = has_run ? LaunchKind::kCopy : LaunchKind::kKernel,
                  .accesses = accesses,
                  .draw = has_run ? std::nullopt : invocation.draw(),
                  .work = std::move(call),
                  .tiny = plan.tiny || has_run,
                  .guess = is_dry_run() ? guess_for(info.schema, invocation.arguments) : Guess()});
  if (format && !outputs.empty()) give_format(outputs[0], format);
  replace_arguments_with_results(plan, outputs, stack);
}

}  // namespace anypu::npu
