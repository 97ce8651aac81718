#include "npu/rules/observer.h"

#include <map>
#include <unordered_set>

#include "npu/device/pinned_memory.h"
#include "npu/findings/source_line.h"
#include "npu/handles.h"
#include "npu/kernels/library.h"
#include "npu/kernels/shapes_only.h"
#include "npu/launch/launch.h"
#include "npu/rules/arguments.h"
#include "npu/rules/verdict.h"

namespace anypu::npu {
namespace {

using c10::DispatchKey;

class Observer final : public c10::OperatorKernel {
 public:
  // A composite is gone by the time the dispatcher reaches BackendSelect, so it is observed in its own place.
  Observer(const c10::OperatorHandle& op, bool composite, std::optional<OperatorRules> rules)
      : name_(intern(c10::toString(op.operator_name()))), composite_(composite), rules_(std::move(rules)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    inspect(op.schema(), torch::jit::last(*stack, op.schema().arguments().size()));
    const CardKernelScope scope(rules_ && rules_->on_card);
    if (composite_) return op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
    op.redispatchBoxed(
        keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), stack);
  }

 private:
  void inspect(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) const {
    bool on_device = false;
    bool has_pinned = false;
    for_each_tensor(arguments, [&](const at::Tensor& tensor, size_t /*index*/) {
      on_device |= tensor.is_privateuseone();
      has_pinned |= lies_in_pinned_memory(tensor);
    });
    if (on_device && rules_ && !CardKernelScope::is_entered() && !computing_shapes())
      Verdict(*rules_, schema, arguments).deliver(schema, arguments);
    // A transfer declares its pinned side itself.
    if (!has_pinned || composite_ || (on_device && schema.name().ends_with("copy_"))) return;
    runtime::Sanitizer* sanitizer = runtime::Runtime::sanitizer();
    if (sanitizer == nullptr) return;
    const char* site = current_source_line().text;
    for_each_tensor(arguments, [&](const at::Tensor& tensor, size_t index) {
      const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
      if (lies_in_pinned_memory(tensor))
        sanitizer->host_uses(name_, site, Access::of(tensor, alias && alias->isWrite()).as_use());
    });
  }

  const char* name_;
  bool composite_;
  // Empty if only the sanitizer needs to see it.
  std::optional<OperatorRules> rules_;
};

bool touches_only_metadata(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const bool is_view = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
  static const std::unordered_set<std::string> kQueries{"aten::is_pinned", "aten::is_set_to",
                                                        "aten::is_same_size", "aten::record_stream",
                                                        "aten::_unsafe_view"};
  return is_view || op.hasTag(at::Tag::inplace_view) || kQueries.contains(schema.name());
}

// Empty unless the operator has rules that no plan checks, or hides calls that a card would not make.
std::optional<OperatorRules> rules_to_observe(const c10::OperatorHandle& op, bool composite) {
  if (!checks_calls() || is_planned(op)) return std::nullopt;
  OperatorRules rules(op);
  // The vendor writes some overloads of a composite itself, and leaves others to PyTorch.
  const bool runs_whole = rules.on_card && (!composite || rules.is_singled_out);
  if (rules.rules.empty() && (!runs_whole || touches_only_metadata(op))) return std::nullopt;
  return rules;
}

}  // namespace

void observe_operators() {
  const bool sanitizes = runtime::Runtime::settings().sanitize;
  if (!checks_calls() && !sanitizes) return;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::map<std::pair<std::string, DispatchKey>, torch::Library*> libraries;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    const std::string scope(name.getNamespace().value_or(""));
    if (!op || (scope != "aten" && scope != "npu") || name == kCreatingOperator) continue;

    const bool composite = op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
                           !op->hasKernelForDispatchKey(DispatchKey::PrivateUse1);
    const std::optional<OperatorRules> rules = rules_to_observe(*op, composite);
    if (!rules && (!sanitizes || composite || touches_only_metadata(*op))) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::BackendSelect)) {
      if (rules && !rules->rules.empty()) {
        TORCH_WARN(rules->rules[0]->row.origin(), " is not checked: ", name, " cannot be observed.");
      }
      continue;
    }
    for (const DispatchKey key : composite
                                     ? std::vector{DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}
                                     : std::vector{DispatchKey::BackendSelect}) {
      torch::Library*& library = libraries[{scope, key}];
      if (library == nullptr) library = &kernel_library(scope.c_str(), key);
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                                     std::make_unique<Observer>(*op, composite, rules)));
    }
  }
}

}  // namespace anypu::npu
