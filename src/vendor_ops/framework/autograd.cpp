#include "vendor_ops/framework/autograd.h"

#include <algorithm>

#include <torch/csrc/autograd/custom_function.h>

namespace anypu::vendor_ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Values run_below_autograd(const c10::OperatorHandle& op, Values stack) {
  const at::AutoDispatchBelowADInplaceOrView below;
  op.callBoxed(&stack);
  return stack;
}

c10::IValue without_tensors(Values values) {
  for (c10::IValue& value : values) {
    if (value.isTensor()) value = c10::IValue();
  }
  return c10::ivalue::Tuple::create(std::move(values));
}

struct Pending {
  const Operator& definition;
  const c10::OperatorHandle& op;
  Call call;
  // Which of the gradient's `towards` were passed.
  std::vector<int64_t> present;
};

struct FusedOperator : torch::autograd::Function<FusedOperator> {
  static variable_list forward(AutogradContext* context, at::TensorList /*inputs*/, Pending* pending) {
    Call& call = pending->call;
    const Gradient& gradient = pending->definition.gradient;
    call.results = run_below_autograd(pending->op, call.arguments);

    variable_list kept;
    for (const char* name : gradient.keeps) kept.push_back(call.tensor(name));
    for (const size_t index : gradient.keeps_results) kept.push_back(call.result(index));
    context->save_for_backward(std::move(kept));
    context->set_materialize_grads(false);
    context->saved_data["definition"] = reinterpret_cast<int64_t>(&pending->definition);
    context->saved_data["schema"] = reinterpret_cast<int64_t>(call.schema);
    context->saved_data["present"] = pending->present;
    context->saved_data["arguments"] = without_tensors(call.arguments);
    context->saved_data["results"] = without_tensors(call.results);

    variable_list outputs;
    for (const size_t index : gradient.from) outputs.push_back(call.result(index));
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    auto& saved = context->saved_data;
    const std::vector<int64_t> present = saved["present"].toIntVector();
    // The last stands for `pending`.
    variable_list input_grads(present.size() + 1);
    if (std::ranges::none_of(grads, &Tensor::defined)) return input_grads;

    const Gradient& gradient = reinterpret_cast<const Operator*>(saved["definition"].toInt())->gradient;
    Call call{reinterpret_cast<const c10::FunctionSchema*>(saved["schema"].toInt()),
              saved["arguments"].toTupleRef().elements().vec(),
              saved["results"].toTupleRef().elements().vec()};
    const variable_list kept = context->get_saved_variables();
    auto next = kept.begin();
    for (const char* name : gradient.keeps) {
      if (next->defined()) call.arguments[call.index_of(name)] = *next;
      ++next;
    }
    for (const size_t index : gradient.keeps_results) call.results[index] = *next++;

    const Values values = gradient.backward(call, grads);
    for (size_t i = 0; i < present.size(); ++i) {
      if (values[present[i]].isTensor()) input_grads[i] = values[present[i]].toTensor();
    }
    return input_grads;
  }
};

}  // namespace

void run_with_gradient(const Operator& definition, const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const Gradient& gradient = definition.gradient;
  Pending pending{definition, op, {&op.schema(), torch::jit::pop(stack, op.schema().arguments().size())}};
  Call& call = pending.call;
  variable_list inputs;
  bool recorded = false;
  for (int64_t i = 0; i < std::ssize(gradient.towards); ++i) {
    const Tensor input = call.tensor(gradient.towards[i]);
    if (!input.defined()) continue;
    inputs.push_back(input);
    pending.present.push_back(i);
    // A forward-mode tangent must be refused, not dropped.
    recorded |= (input.requires_grad() && at::GradMode::is_enabled()) || input._fw_grad(0).defined();
  }
  if (recorded) {
    const variable_list outputs = FusedOperator::apply(at::TensorList(inputs), &pending);
    for (size_t i = 0; i < outputs.size(); ++i) call.results[gradient.from[i]] = outputs[i];
  } else {
    call.results = run_below_autograd(op, std::move(call.arguments));
  }
  std::ranges::move(call.results, std::back_inserter(stack));
}

}  // namespace anypu::vendor_ops
