#include "vendor_ops/framework/work.h"

#include <algorithm>

#include "vendor_ops/framework/results.h"

namespace anypu::vendor_ops {
namespace {

c10::IValue kept(const c10::IValue& value, Role role) {
  const auto keep = [&](const Tensor& tensor) {
    if (!is_on_host(role, tensor)) return npu::alias_of(tensor);
    const npu::KernelScope scope;
    return tensor.clone();
  };
  if (value.isTensor()) return value.toTensor().defined() ? keep(value.toTensor()) : Tensor();
  if (!value.isTensorList()) return value.isList() ? value.toList().copy() : value;
  Tensors members = value.toTensorVector();
  for (Tensor& member : members) member = keep(member);
  return members;
}

bool looks_the_same(const Output& a, const Output& b) {
  return a.kind == b.kind && a.dtype == b.dtype &&
         c10::SymIntArrayRef(a.shape) == c10::SymIntArrayRef(b.shape) &&
         std::ranges::equal(a.members, b.members, looks_the_same);
}

}  // namespace

OperatorWork::OperatorWork(const Call& call, const Outputs& outputs, const Values& results,
                           const Tensor& workspace)
    : call_{call.overload} {
  call_.arguments.reserve(call.arguments.size());
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    call_.arguments.push_back(kept(call.arguments[i], call.overload->roles[i]));
  }
  if (workspace.defined()) call_.workspace = npu::alias_of(workspace);
  for (const c10::IValue& result : results) {
    if (result.isTensor() && !result.toTensor().defined()) results_.emplace_back();
    for_each_tensor(result, [&](const Tensor& tensor) { results_.push_back(npu::alias_of(tensor)); });
  }
  for (size_t i = 0; call.overload->fills_out() && i < outputs.size(); ++i) {
    const Tensor given = call.overload->given_result(call_.arguments, i).toTensor();
    const auto shape = C10_AS_INTARRAYREF_SLOW(outputs[i].shape);
    // A tensor for a result that is switched off stays as it is.
    results_.push_back(
        c10::multiply_integers(shape) > 0
            ? given
            : npu::tensor_over(given.storage(), npu::TensorLayout::contiguous(shape, outputs[i].dtype), 0));
  }
}

void OperatorWork::fill(Results results) {
  const Definition& definition = call_.overload->definition;
  if (definition.compute) return definition.compute(call_, results);
  if (definition.fast && definition.fast(call_, results)) return;
  const Tensors values = definition.reference(call_);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined() || results[i].numel() == 0) continue;
    TORCH_INTERNAL_ASSERT(i < values.size() && values[i].sizes() == results[i].sizes(),
                          "the reference does not give result ", i, " the shape ", results[i].sizes());
    results[i].copy_(values[i]);
  }
}

void OperatorWork::execute(npu::RandomDraw numbers) {
  const npu::KernelScope scope;
  call_.numbers = numbers;
  call_.group = &group_;
  try {
    if (!call_.overload->fills_out()) return fill(results_);
    // Kernels count on contiguous results, and the program's tensors need not be.
    Tensors dense;
    for (const Tensor& result : results_) dense.push_back(result.contiguous());
    fill(dense);
    for (size_t i = 0; i < dense.size(); ++i) results_[i].copy_(dense[i]);
  } catch (const c10::Error& error) {
    cancel(error.what_without_backtrace());
    throw;
  }
}

void OperatorWork::write_indices() const {
  const npu::KernelScope scope;
  call_.overload->definition.indices(call_, results_);
}

std::unique_ptr<npu::Work> OperatorWork::move_to_heap() {
  return std::make_unique<OperatorWork>(std::move(*this));
}

std::unique_ptr<npu::Work> OperatorWork::rebound(std::string_view argument, const c10::IValue& value) const {
  const Overload& overload = *call_.overload;
  auto copy = std::make_unique<OperatorWork>(*this);
  const int index = overload.find(argument);
  with_name_in_refusals(overload, [&] {
    ANYPU_EXPECT(index != kNoArgument, "there is no argument '", argument, "'");
    const Role role = overload.roles[index];
    const c10::TypePtr& type = overload.schema.arguments()[index].type();
    ANYPU_EXPECT_OR(kType, value.type()->isSubtypeOf(*type), argument, " must be ", type->str(), ", but is ",
                    value.type()->str());
    ANYPU_EXPECT_SUPPORTED(role != Role::kGroup && std::ranges::count(overload.returned, index) == 0,
                           argument, " cannot be changed once the call is made");
    for_each_tensor(value, [&](const Tensor& tensor) {
      ANYPU_EXPECT(is_on_host(role, tensor) ? tensor.is_cpu() : tensor.is_privateuseone(), argument,
                   " cannot be on ", tensor.device());
      npu::check_within_storage(tensor, overload.schema.name().c_str());
    });
    copy->call_.arguments[index] = kept(value, role);

    const Definition& definition = overload.definition;
    ANYPU_EXPECT(
        std::ranges::equal(vendor_ops::describe(call_), vendor_ops::describe(copy->call_), looks_the_same),
        "this ", argument, " would change the shape or dtype of a result");
    ANYPU_EXPECT(!definition.draws || definition.draws(call_) == definition.draws(copy->call_), "this ",
                 argument, " would change whether random numbers are drawn");
    ANYPU_EXPECT(!definition.workspace || definition.workspace(copy->call_) <= call_.workspace.numel(),
                 "this ", argument, " would need a larger workspace");
  });
  return copy;
}

void OperatorWork::cancel(const std::string& why) {
  if (group_.engine == nullptr) return;
  collectives::Group& group = group_.engine->group();
  group.report(
      c10::str(group.options().name_rank(group.rank()), " could not run ", call_.overload->name, ": ", why));
}

}  // namespace anypu::vendor_ops
