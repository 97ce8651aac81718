#include "vendor_ops/framework/operator.h"

#include <algorithm>

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "npu/kernels/alias.h"
#include "npu/kernels/library.h"
#include "npu/launch/launch.h"
#include "vendor_ops/framework/autograd.h"
#include "vendor_ops/framework/registration.h"

namespace anypu::vendor_ops {
namespace {

using torch::jit::Stack;

std::vector<Operator>& definitions() {
  static auto& all = *new std::vector<Operator>();
  return all;
}

std::vector<Tensor> tensors_among(const Values& values) {
  std::vector<Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    if (value.isTensorList()) std::ranges::move(value.toTensorVector(), std::back_inserter(tensors));
  }
  return tensors;
}

Values aliases_of(Values values) {
  for (c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      value = alias_of(value.toTensor());
    } else if (value.isTensorList()) {
      std::vector<Tensor> list = value.toTensorVector();
      for (Tensor& tensor : list) tensor = alias_of(tensor);
      value = std::move(list);
    }
  }
  return values;
}

Call take_call(const c10::OperatorHandle& op, Stack& stack) {
  return {&op.schema(), torch::jit::pop(stack, op.schema().arguments().size())};
}

void prepare_only(const Operator& definition, const c10::OperatorHandle& op, Stack& stack) {
  std::ranges::move(definition.prepare(take_call(op, stack)), std::back_inserter(stack));
}

void run_composed(const Operator& definition, const c10::OperatorHandle& op, Stack& stack) {
  for (const c10::IValue& value : torch::jit::last(stack, op.schema().arguments().size())) {
    if (!value.isTensor()) continue;
    const c10::Device device = value.toTensor().device();
    TORCH_CHECK_NOT_IMPLEMENTED(device.is_privateuseone() || device.is_meta(), "Could not run '",
                                op.schema().name(), "' with arguments from the '",
                                c10::DeviceTypeName(device.type()), "' backend.");
  }
  prepare_only(definition, op, stack);
}

void run_on_device(const Operator& definition, const c10::OperatorHandle& op, Stack& stack) {
  Call call = take_call(op, stack);
  const char* name = op.schema().name().c_str();
  const std::vector<Tensor> inputs = tensors_among(call.arguments);
  const c10::Device device = inputs.at(0).device();
  std::vector<Access> accesses;
  int64_t elements = 0;
  for (const Tensor& input : inputs) {
    ANYPU_EXPECT(call, input.device() == device,
                 "Expected all tensors to be on the same device, but found at least two devices, ", device,
                 " and ", input.device());
    check_within_storage(input, name);
    accesses.push_back(reads(input));
    elements += input.numel();
  }

  call.results = definition.prepare(call);
  for (const Tensor& output : tensors_among(call.results)) {
    accesses.push_back(writes(output));
    elements += output.numel();
    if (op.schema().is_mutable()) output.unsafeGetTensorImpl()->bump_version();
  }

  FunctionWork work([compute = definition.compute,
                     aliased = Call{call.schema, aliases_of(call.arguments), aliases_of(call.results)}] {
    const KernelScope scope;
    compute(aliased);
  });
  launch(runtime::current_stream(device.index()), {.name = name,
                                                   .accesses = accesses,
                                                   .work = std::move(work),
                                                   .tiny = is_tiny(std::ssize(accesses), elements)});
  std::ranges::move(call.results, std::back_inserter(stack));
}

class BoundKernel final : public c10::OperatorKernel {
 public:
  using Function = void (*)(const Operator&, const c10::OperatorHandle&, Stack&);

  static torch::CppFunction make(Function function, const Operator& definition) {
    return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoundKernel>(function, definition));
  }

  BoundKernel(Function function, const Operator& definition) : function_(function), definition_(definition) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    function_(definition_, op, *stack);
  }

 private:
  Function function_;
  const Operator& definition_;
};

// None has a CPU kernel, as with the vendor. None is on an autocast list either.

}  // namespace

void register_operators() {
  // A fragment, so that other libraries can add to the namespace.
  auto& schemas = *new torch::Library(torch::Library::FRAGMENT, "npu", std::nullopt, __FILE__, __LINE__);
  torch::Library& composed = kernel_library("npu", c10::DispatchKey::CompositeImplicitAutograd);
  torch::Library& device = kernel_library("npu");
  torch::Library& meta = kernel_library("npu", c10::DispatchKey::Meta);
  torch::Library& autograd = kernel_library("npu", c10::DispatchKey::Autograd);
  for (const Operator& definition : definitions()) {
    std::vector<at::Tag> tags;
    if (definition.random) tags.push_back(at::Tag::nondeterministic_seeded);
    c10::FunctionSchema schema = torch::schema(definition.schema);
    const std::string name = c10::toString(schema.operator_name());
    schemas.def(std::move(schema), std::as_const(tags));
    if (definition.compute == nullptr) {
      composed.impl(name.c_str(), BoundKernel::make(run_composed, definition));
      continue;
    }
    device.impl(name.c_str(), BoundKernel::make(run_on_device, definition));
    meta.impl(name.c_str(), BoundKernel::make(prepare_only, definition));
    autograd.impl(name.c_str(), definition.gradient.backward != nullptr
                                    ? BoundKernel::make(run_with_gradient, definition)
                                    : torch::autograd::autogradNotImplementedFallback());
  }
}

Define::Define(Operator op) { definitions().push_back(std::move(op)); }

}  // namespace anypu::vendor_ops
