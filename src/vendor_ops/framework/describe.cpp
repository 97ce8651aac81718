#include <ATen/ops/empty.h>

#include "vendor_ops/framework/contract.h"
#include "vendor_ops/framework/results.h"

namespace anypu::vendor_ops {
namespace {

void check_out(const Call& call, const Outputs& outputs) {
  const Overload& overload = *call.overload;
  for (size_t i = 0; i < outputs.size(); ++i) {
    // Callers pass any tensor for a result that they have switched off.
    if (c10::multiply_integers(outputs[i].shape) == 0) continue;
    const Tensor& tensor = overload.given_result(call.arguments, i).toTensor();
    const c10::SymIntArrayRef shape = outputs[i].shape;
    ANYPU_EXPECT(tensor.sym_sizes() == shape && tensor.scalar_type() == outputs[i].dtype,
                 overload.name_of(overload.returned[i]),
                 overload.out == kNoArgument ? "" : c10::str("[", i, "]"), " must be ", outputs[i].dtype,
                 shape, ", but is ", tensor.scalar_type(), tensor.sym_sizes());
  }
}

const Form& check_call(const Call& call, Sizes& sizes) {
  const Overload& overload = *call.overload;
  if (overload.out != kNoArgument) {
    const size_t count = call.arguments[overload.out].toListRef().size();
    ANYPU_EXPECT(count == overload.returned.size(), "out must hold ", overload.returned.size(),
                 " tensors, but holds ", count);
  }
  const Form& form = match(call, sizes);
  if (overload.definition.check) overload.definition.check(call, sizes);
  return form;
}

Tensor empty_tensor(const Output& output, c10::Device device) {
  return at::empty_symint(output.shape, at::device(device).dtype(output.dtype));
}

}  // namespace

void with_name_in_refusals(const Overload& overload, c10::function_ref<void()> checks) {
  try {
    checks();
  } catch (const Refusal& refusal) {
    TORCH_CHECK(false, overload.schema.name(), ": ", refusal.msg());
  }
}

Outputs describe(const Call& call) {
  const Overload& overload = *call.overload;
  Outputs outputs;
  with_name_in_refusals(overload, [&] {
    Sizes sizes(overload.contract().labels);
    const Form& form = check_call(call, sizes);
    outputs = overload.definition.prepare ? overload.definition.prepare(call) : outputs_by(form, call, sizes);
    if (overload.fills_out()) check_out(call, outputs);
  });
  return outputs;
}

Splits splits_of(const Call& call) {
  const Overload& overload = *call.overload;
  // The whole tensors of an operator that communicates need not be a call that one rank could make.
  const Outputs outputs = overload.communicates() ? Outputs() : describe(call);
  if (overload.definition.splits) return overload.definition.splits(call);
  Sizes sizes(overload.contract().labels);
  return splits_by(check_call(call, sizes), call, sizes, outputs);
}

c10::Device device_of(const Call& call) {
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const Tensor tensor = first_tensor(call.arguments[i]);
    if (tensor.defined() && !is_on_host(call.overload->roles[i], tensor)) return tensor.device();
  }
  if (const int named = call.overload->find("device"); named != kNoArgument)
    return call.arguments[named].toOptional<c10::Device>().value_or(at::kCPU);
  TORCH_CHECK(false, call.overload->schema.name(), " needs a tensor on the device");
}

Values allocate(const Outputs& outputs, c10::Device device) {
  Values values;
  values.reserve(outputs.size());
  for (const Output& output : outputs) {
    if (output.kind == Output::Kind::kTensor) {
      values.emplace_back(empty_tensor(output, device));
    } else if (output.kind == Output::Kind::kList) {
      c10::List<Tensor> members;
      for (const Output& member : output.members) members.push_back(empty_tensor(member, device));
      values.emplace_back(std::move(members));
    } else {
      values.push_back(output.value);
    }
  }
  return values;
}

Values empty_results(const Call& call) {
  const Outputs outputs = describe(call);
  return call.overload->fills_out() ? Values() : allocate(outputs, device_of(call));
}

}  // namespace anypu::vendor_ops
