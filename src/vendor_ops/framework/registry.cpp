#include "vendor_ops/framework/registry.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <set>

#include <ATen/FunctionalTensorWrapper.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "npu/findings/calls.h"
#include "vendor_ops/framework/gradient.h"
#include "vendor_ops/framework/limits.h"
#include "vendor_ops/framework/results.h"

namespace anypu::vendor_ops {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

Call take_call(const Overload& overload, Stack& stack) {
  return {&overload, torch::jit::pop(stack, overload.roles.size())};
}

void run_on_device(const Overload& overload, const c10::OperatorHandle& /*op*/, Stack& stack) {
  std::ranges::move(launch_call(take_call(overload, stack)), std::back_inserter(stack));
}

void run_on_meta(const Overload& overload, const c10::OperatorHandle& /*op*/, Stack& stack) {
  std::ranges::move(empty_results(take_call(overload, stack)), std::back_inserter(stack));
}

void run_composed(const Overload& overload, const c10::OperatorHandle& /*op*/, Stack& stack) {
  const Call call = take_call(overload, stack);
  const c10::Device device = device_of(call);
  TORCH_CHECK_NOT_IMPLEMENTED(device.is_privateuseone() || device.is_meta(), "Could not run '",
                              overload.schema.name(), "' with arguments from the '",
                              c10::DeviceTypeName(device.type()), "' backend.");
  // Autocast lists none of the vendor's operators, so it must not reach their parts either.
  const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
  describe(call);
  if (device.is_privateuseone()) check_limits(call);
  with_name_in_refusals(
      overload, [&] { std::ranges::move(overload.definition.compose(call), std::back_inserter(stack)); });
  if (device.is_privateuseone()) npu::count_vendor_operator(overload.schema.name().c_str());
}

// Under torch.func.functionalize, X_ becomes X, as with the vendor. The compiler has its own way, which
// copies nothing.
bool ran_out_of_place(const Call& call) {
  namespace functional = at::functionalization::impl;
  const std::string& name = call.overload->name;
  if (!name.ends_with('_') || call.overload->returned != std::vector{0} || !call.arguments[0].isTensor())
    return false;
  const Tensor& changed = call.arguments[0].toTensor();
  if (!functional::isFunctionalTensor(changed) || changed.key_set().has(DispatchKey::Python)) return false;
  const std::string plain = name.substr(0, name.size() - 1);
  if (!c10::Dispatcher::singleton().findSchema({plain, ""})) return false;
  functional::replace_(changed,
                       functional::from_functional_tensor(call.call(plain.c_str(), {})[0].toTensor()));
  functional::commit_update(changed);
  functional::sync(changed);
  return true;
}

void run_traceable(const Overload& overload, const c10::OperatorHandle& /*op*/, Stack& stack) {
  const Call call = take_call(overload, stack);
  if (ran_out_of_place(call)) return stack.push_back(call.arguments[0]);
  Values others = call.arguments;
  c10::Dispatcher::singleton().findSchemaOrThrow(overload.traceable->name().c_str(), "").callBoxed(&others);
  auto other = others.begin();
  for (size_t result = 0; result < overload.returned.size(); ++result) {
    stack.push_back(overload.returned[result] == kNoArgument ? *other++
                                                             : overload.given_result(call.arguments, result));
  }
}

class BoundKernel final : public c10::OperatorKernel {
 public:
  using Function = void (*)(const Overload&, const c10::OperatorHandle&, Stack&);

  static torch::CppFunction make(DispatchKey key, Function function, const Overload& overload) {
    return torch::dispatch(
        key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoundKernel>(function, overload)));
  }

  BoundKernel(Function function, const Overload& overload) : function_(function), overload_(overload) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) {
    function_(overload_, op, *stack);
  }

 private:
  Function function_;
  const Overload& overload_;
};

// None has a CPU kernel, as with the vendor. None is on an autocast list either.
std::unique_ptr<torch::Library> define(const Overload& overload, c10::FunctionSchema schema, bool launches) {
  const Definition& definition = overload.definition;
  // A fragment, so that other libraries can add to the namespace.
  auto library = std::make_unique<torch::Library>(
      torch::Library::FRAGMENT, std::string(*schema.getNamespace()), std::nullopt, __FILE__, __LINE__);
  const std::string name = c10::toString(schema.operator_name());
  schema.setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
  const std::vector<at::Tag> tags(definition.draws ? 1 : 0, at::Tag::nondeterministic_seeded);
  library->def(std::move(schema), tags);
  const auto add = [&](DispatchKey key, BoundKernel::Function function) {
    library->impl(name.c_str(), BoundKernel::make(key, function, overload));
  };
  if (!launches) {
    add(DispatchKey::CompositeImplicitAutograd, definition.compose ? run_composed : run_traceable);
    if (!definition.compose && name.ends_with('_')) add(DispatchKey::Functionalize, run_traceable);
    return library;
  }
  add(DispatchKey::PrivateUse1, run_on_device);
  add(DispatchKey::Meta, run_on_meta);
  if (definition.gradient != nullptr && !overload.fills_out()) {
    add(DispatchKey::Autograd, run_with_gradient);
  } else {
    library->impl(name.c_str(),
                  torch::dispatch(DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
  }
  return library;
}

struct Registration {
  Registration(const Schema& row, const Definition& definition) : overload(row, definition) {
    if (overload.traceable) traceable = define(overload, *overload.traceable, /*launches=*/true);
  }

  void offer() {
    own = define(overload, overload.schema, !overload.traceable && !overload.definition.compose);
  }

  const Overload overload;
  // Handles that PyTorch has given out stay valid while the name changes hands.
  const c10::RegistrationHandleRAII name =
      c10::Dispatcher::singleton().registerName(overload.schema.operator_name());
  std::unique_ptr<torch::Library> own, traceable;
};

struct Registry {
  std::mutex mutex;
  std::deque<Definition> definitions;
  std::deque<Registration> registrations;
};

// Never destroyed, since work may still be queued at exit.
Registry& registry() {
  static auto& only = *new Registry();
  return only;
}

std::set<std::string> names_with_a_schema() {
  std::set<std::string> names;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!name.name.starts_with("aten::") && c10::Dispatcher::singleton().findSchema(name)) {
      names.insert(name.name);
    }
  }
  return names;
}

template <typename Test>
const Overload& find_registered(std::string_view what, Test test) {
  const std::lock_guard lock(registry().mutex);
  for (const Registration& registration : registry().registrations) {
    if (test(registration.overload)) return registration.overload;
  }
  TORCH_CHECK(false, "anypu has no operator ", what);
}

}  // namespace

void add_definition(const Definition& definition) {
  const std::lock_guard lock(registry().mutex);
  registry().definitions.push_back(definition);
}

void register_operators() {
  const std::lock_guard lock(registry().mutex);
  const std::set<std::string> taken = names_with_a_schema();
  std::set<const Schema*> done;
  for (const Registration& registration : registry().registrations) done.insert(&registration.overload.row);
  const auto add = [&](const Schema* row, const Definition& definition) {
    if (row == nullptr || !done.insert(row).second) return;
    Registration& added = registry().registrations.emplace_back(*row, definition);
    if (!taken.contains(added.overload.schema.name())) added.offer();
  };
  for (const Definition& definition : registry().definitions) add(definition.schema, definition);
  for (const Definition& definition : registry().definitions) add(definition.schema->out_form, definition);
}

std::vector<const Overload*> overloads() {
  const std::lock_guard lock(registry().mutex);
  std::vector<const Overload*> all;
  for (const Registration& registration : registry().registrations) all.push_back(&registration.overload);
  return all;
}

const Overload& find_overload(std::string_view name) {
  return find_registered(name, [&](const Overload& overload) { return overload.name == name; });
}

const Overload& find_overload(const Schema& row) {
  return find_registered(row.text, [&](const Overload& overload) { return &overload.row == &row; });
}

bool is_offered(const Overload& overload) {
  const std::lock_guard lock(registry().mutex);
  return std::ranges::any_of(registry().registrations, [&](const Registration& registration) {
    return &registration.overload == &overload && registration.own != nullptr;
  });
}

bool withdraw(std::string_view name) {
  const std::lock_guard lock(registry().mutex);
  bool any = false;
  for (Registration& registration : registry().registrations) {
    if (registration.overload.schema.name() != name) continue;
    registration.own.reset();
    any = true;
  }
  return any;
}

void reinstate(std::string_view name) {
  const std::lock_guard lock(registry().mutex);
  if (names_with_a_schema().contains(std::string(name))) return;
  for (Registration& registration : registry().registrations) {
    if (registration.overload.schema.name() == name) registration.offer();
  }
}

}  // namespace anypu::vendor_ops
