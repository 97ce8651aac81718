#include "npu/rules/observer.h"

#include <map>
#include <unordered_set>

#include <c10/core/impl/PythonDispatcherTLS.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "npu/device/pinned_memory.h"
#include "npu/dry/host_tensors.h"
#include "npu/findings/source_line.h"
#include "npu/handles.h"
#include "npu/kernels/executor.h"
#include "npu/kernels/library.h"
#include "npu/kernels/shapes_only.h"
#include "npu/launch/launch.h"
#include "npu/rules/arguments.h"
#include "npu/rules/card_scope.h"
#include "npu/rules/clean_calls.h"
#include "npu/rules/format_rules.h"
#include "npu/rules/verdict.h"

namespace anypu::npu {
namespace {

using c10::DispatchKey;

// An operator that PyTorch composes is observed in place of its kernel, which only npu tensors then reach.
// Any other is observed at BackendSelect.
std::optional<DispatchKey> composed_at(const c10::OperatorHandle& op, bool sees_host) {
  if (op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) return std::nullopt;
  if (op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
    return DispatchKey::CompositeImplicitAutograd;
  // The sanitizer has to see calls on pinned CPU tensors too, and a dry run those on large ones.
  if (sees_host && !op.hasKernelForDispatchKey(DispatchKey::BackendSelect)) return std::nullopt;
  for (const DispatchKey key :
       {DispatchKey::CompositeExplicitAutogradNonFunctional, DispatchKey::CompositeExplicitAutograd}) {
    if (op.hasKernelForDispatchKey(key)) return key;
  }
  return std::nullopt;
}

std::map<std::string, CompositeAdapter>& composite_adapters() {
  static auto& all = *new std::map<std::string, CompositeAdapter>();
  return all;
}

CompositeAdapter adapter_of(const c10::OperatorHandle& op) {
  const auto found = composite_adapters().find(c10::toString(op.operator_name()));
  return found == composite_adapters().end() ? nullptr : found->second;
}

class Observer final : public c10::OperatorKernel {
 public:
  Observer(const c10::OperatorHandle& op, std::optional<DispatchKey> composite,
           std::optional<OperatorRules> rules)
      : name_(intern(c10::toString(op.operator_name()))),
        composite_(composite),
        adapter_(adapter_of(op)),
        rules_(std::move(rules)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (rules_ && !rules_->rules.empty() && !CardKernelScope::is_entered()) judge(op.schema(), arguments);
    if (!composite_ && runtime::Runtime::settings().sanitize) watch_pinned_memory(op.schema(), arguments);
    if (!formats_matter() || !rules_ || !rules_->on_card) return run(op, keys, stack);
    check_formats(op.schema(), arguments);
    const auto format = format_of_result(op.schema(), arguments);
    run(op, keys, stack);
    if (format) give_format(torch::jit::peek(*stack, 0, op.schema().returns().size()).toTensor(), format);
  }

 private:
  void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    const CardKernelScope scope(rules_ && rules_->on_card);
    if (!composite_) {
      if (is_dry_run() && skip_on_host(op, *stack)) return;
      return op.redispatchBoxed(
          keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect), stack);
    }
    if (adapter_ == nullptr) return compose(op, stack);
    adapter_(*stack, op.schema().arguments().size(), [&] { compose(op, stack); });
  }

  void compose(const c10::OperatorHandle& op, torch::jit::Stack* stack) const {
    const auto* python = c10::impl::PythonDispatcherTLS::get_state();
    if (python != nullptr && composite_ == DispatchKey::CompositeImplicitAutograd) {
      // Tracing prefers PyTorch's Python decompositions, which a back end without kernels still gets.
      return (*python)->python_dispatcher(op, c10::DispatchKeySet(DispatchKey::AutogradPrivateUse3), stack);
    }
    op.callBoxedForDispatchKey(*composite_, *stack);
  }

  static bool has_npu_tensor(c10::ArrayRef<c10::IValue> arguments) {
    bool found = false;
    for_each_tensor(arguments,
                    [&](const at::Tensor& tensor, size_t /*index*/) { found |= tensor.is_privateuseone(); });
    return found;
  }

  void judge(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) const {
    if (computing_shapes() || (!composite_ && !has_npu_tensor(arguments))) return;
    const CleanCall call(this, arguments);
    if (!call.can_be_judged() || call.is_remembered()) return;
    // A trace launches nothing.
    if (c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE)) return;
    const Verdict verdict(rules_->rules, schema, arguments);
    if (verdict.is_clean()) call.remember();
    verdict.deliver(schema, arguments);
  }

  void watch_pinned_memory(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) const {
    bool has_pinned = false;
    for_each_tensor(arguments, [&](const at::Tensor& tensor, size_t /*index*/) {
      has_pinned |= lies_in_pinned_memory(tensor);
    });
    // A transfer declares its pinned side itself.
    if (!has_pinned || (has_npu_tensor(arguments) && schema.name().ends_with("copy_"))) return;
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
  std::optional<DispatchKey> composite_;
  CompositeAdapter adapter_;
  // Empty if only its CPU tensors matter.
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
  const bool runs_whole = rules.on_card && (!composite || rules.is_singled_out) &&
                          (collecting_findings() || op.operator_name().name.starts_with("aten::"));
  if (rules.rules.empty() && (!runs_whole || touches_only_metadata(op))) return std::nullopt;
  return rules;
}

}  // namespace

void adapt_composite(const char* name, CompositeAdapter adapter) { composite_adapters()[name] = adapter; }

void observe_operators() {
  const bool sees_host = runtime::Runtime::settings().sanitize || is_dry_run();
  if (!checks_calls() && !sees_host) return;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::map<std::pair<std::string, DispatchKey>, torch::Library*> libraries;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    const std::string scope(name.getNamespace().value_or(""));
    if (!op || (scope != "aten" && scope != "npu") || name == kCreatingOperator) continue;

    const std::optional<DispatchKey> composite = composed_at(*op, sees_host);
    const bool is_implicit = composite == DispatchKey::CompositeImplicitAutograd;
    const std::optional<OperatorRules> rules = rules_to_observe(*op, is_implicit);
    if (!rules && adapter_of(*op) == nullptr && (!sees_host || composite || touches_only_metadata(*op)))
      continue;
    if (!composite && op->hasKernelForDispatchKey(DispatchKey::BackendSelect)) {
      if (rules && !rules->rules.empty()) {
        TORCH_WARN(rules->rules[0]->row.origin(), " is not checked: ", name, " cannot be observed.");
      }
      continue;
    }
    std::vector keys{composite ? DispatchKey::PrivateUse1 : DispatchKey::BackendSelect};
    if (is_implicit) keys.push_back(DispatchKey::AutogradPrivateUse1);
    for (const DispatchKey key : keys) {
      torch::Library*& library = libraries[{scope, key}];
      if (library == nullptr) library = &kernel_library(scope.c_str(), key);
      library->impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(
                                                     std::make_unique<Observer>(*op, composite, rules)));
    }
  }
}

}  // namespace anypu::npu
