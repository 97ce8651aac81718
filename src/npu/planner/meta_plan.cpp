#include "npu/planner/meta_plan.h"

#include <mutex>

#include <ATen/ops/empty_strided.h>

namespace anypu::npu {
namespace {

std::atomic<bool> auditing{false};
std::mutex audit_mutex;
auto& audits = *new std::map<std::string, MetaAudit>();

at::Tensor on_meta(const at::Tensor& tensor) {
  if (tensor.is_cpu() && tensor.dim() == 0) return tensor;
  at::Tensor meta =
      at::empty_strided(tensor.sizes(), tensor.strides(), at::device(at::kMeta).dtype(tensor.dtype()));
  meta._set_conj(tensor.is_conj());
  meta._set_neg(tensor.is_neg());
  return meta;
}

// The kind of the first difference, or null.
const char* compare_layouts(const TensorLayout& meta, const TensorLayout& real) {
  if (meta.dtype != real.dtype) return "dtype";
  if (meta.sizes != real.sizes) return "sizes";
  for (size_t dim = 0; dim < real.sizes.size() && real.numel() > 0; ++dim) {
    if (real.sizes[dim] > 1 && meta.strides[dim] != real.strides[dim]) return "strides";
  }
  return nullptr;
}

std::string describe_layout(const TensorLayout& layout) {
  return c10::str(layout.dtype, c10::IntArrayRef(layout.sizes), c10::IntArrayRef(layout.strides));
}

std::map<std::string, std::string> differences_between(const Plan& meta, const Plan& real) {
  if (meta.outputs.size() != real.outputs.size())
    return {{"count", c10::str(meta.outputs.size(), " results, not ", real.outputs.size())}};
  std::map<std::string, std::string> differences;
  const auto compare = [&](const TensorLayout& ours, const TensorLayout& theirs) {
    if (const char* kind = compare_layouts(ours, theirs))
      differences.emplace(kind, describe_layout(ours) + ", not " + describe_layout(theirs));
  };
  for (size_t i = 0; i < real.outputs.size(); ++i) compare(meta.outputs[i].layout, real.outputs[i].layout);
  for (size_t i = 0; i < real.slots.size(); ++i) compare(meta.slots[i].layout, real.slots[i].layout);
  return differences;
}

}  // namespace

std::shared_ptr<const Plan> plan_from_meta(const Invocation& invocation) {
  const c10::OperatorHandle& op = invocation.info.op;
  if (!op.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta)) return nullptr;
  return plan_from_meta(invocation, [&](torch::jit::Stack& stack) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  });
}

std::shared_ptr<const Plan> plan_from_meta(const Invocation& invocation,
                                           c10::function_ref<void(torch::jit::Stack&)> kernel) {
  const KernelScope scope(/*inference=*/false);
  torch::jit::Stack stack = invocation.arguments.vec();
  for (c10::IValue& value : stack) {
    if (value.isDevice()) value = c10::Device(at::kMeta);
    if (value.isGenerator()) value = c10::IValue();
    if (value.isList()) value = value.toList().copy();
  }
  c10::SmallVector<at::Tensor, 6> operands;
  for (const Operand& operand : invocation.operands) {
    const at::Tensor& meta = operands.emplace_back(
        operand.repeats_owner ? at::Tensor(operands[operand.storage_owner]) : on_meta(*operand.tensor));
    operand.element < 0 ? void(stack[operand.argument] = meta)
                        : stack[operand.argument].toList().set(operand.element, meta);
  }
  try {
    kernel(stack);
  } catch (const c10::NotImplementedError&) {
    return nullptr;
  }
  const auto plan = std::make_shared<Plan>(invocation);
  plan->note_changes(operands);
  plan->add_results(stack);
  ++dispatch_counters().plans_from_meta;
  return plan;
}

void audit_meta_plan(const Invocation& invocation, const Plan& real) {
  if (!auditing) return;
  std::shared_ptr<const Plan> meta;
  std::map<std::string, std::string> differences;
  try {
    meta = plan_from_meta(invocation);
    if (meta) differences = differences_between(*meta, real);
  } catch (const std::exception& error) {
    differences.emplace("error", std::string(error.what()).substr(0, 200));
  }
  const std::lock_guard lock(audit_mutex);
  MetaAudit& audit = audits[invocation.info.name];
  if (differences.empty()) ++(meta ? audit.agreed : audit.unplanned);
  audit.differences.merge(differences);
}

std::map<std::string, MetaAudit> restart_meta_audit(bool on) {
  auditing = on;
  const std::lock_guard lock(audit_mutex);
  return std::exchange(audits, {});
}

}  // namespace anypu::npu
