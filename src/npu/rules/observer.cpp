#include "npu/rules/observer.h"

#include <sstream>
#include <unordered_set>

#include <c10/util/ScopeExit.h>

#include "npu/device/pinned_memory.h"
#include "npu/findings/findings.h"
#include "npu/findings/source_line.h"
#include "npu/launch/launch.h"
#include "npu/planner/planner.h"
#include "npu/planner/registration.h"
#include "npu/rules/documented_limits.h"

namespace anypu::npu {
namespace {

using c10::DispatchKey;

// How many enclosing operators have a kernel of their own on a card. What they call here is not the card's
// concern.
constinit thread_local int enclosing_card_kernels = 0;

bool checks_card() { return collecting_findings() && chip().has_kernel_list; }

bool card_has_kernel(const c10::OperatorHandle& op) {
  static const auto& listed = *[] {
    std::istringstream names(
#include "npu/rules/ascend_kernels.inc"
    );
    auto* all = new std::unordered_set<std::string>();
    for (std::string name; names >> name;) all->insert("aten::" + name);
    return all;
  }();
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::")) return op.hasKernelForDispatchKey(DispatchKey::PrivateUse1);
  // In-place and functional forms are generated from one another.
  const std::string other_form = name.ends_with('_') ? name.substr(0, name.size() - 1) : name + "_";
  const bool ours_alone =
      op.hasKernelForDispatchKey(DispatchKey::PrivateUse1) && !op.hasKernelForDispatchKey(DispatchKey::CPU);
  return ours_alone || listed.contains(name) || listed.contains(other_form);
}

template <typename Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> arguments, Visit visit) {
  for (size_t index = 0; index < arguments.size(); ++index) {
    const c10::IValue& argument = arguments[index];
    for (const c10::IValue& value : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor(), index);
    }
  }
}

class Observer final : public c10::OperatorKernel {
 public:
  // A composite is gone by the time the dispatcher reaches BackendSelect, so it is observed in its own place.
  Observer(const c10::OperatorHandle& op, bool composite)
      : name_(intern(c10::toString(op.operator_name()))),
        composite_(composite),
        on_card_(card_has_kernel(op)) {
    for (const DocumentedLimit& limit : documented_limits()) {
      if (checks_card() && limit.operation == name_) limits_.push_back(&limit);
    }
  }

  bool has_limits() const { return !limits_.empty(); }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    inspect(op.schema(), torch::jit::last(*stack, op.schema().arguments().size()));
    enclosing_card_kernels += on_card_ ? 1 : 0;
    const auto leave = c10::make_scope_exit([this] { enclosing_card_kernels -= on_card_ ? 1 : 0; });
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
      has_pinned |= has_pinned_storage(tensor);
    });
    if (on_device && enclosing_card_kernels == 0 && !computing_shapes()) {
      for (const DocumentedLimit* limit : limits_) {
        if (!limit->crossed(arguments)) continue;
        note_finding(runtime::Rule::kDocumentedLimit, name_,
                     c10::str(limit->limit, " (", limit->source, ")"));
      }
    }
    // A transfer declares its pinned side itself.
    if (!has_pinned || composite_ || (on_device && schema.name().ends_with("copy_"))) return;
    runtime::Sanitizer* sanitizer = runtime::Runtime::sanitizer();
    if (sanitizer == nullptr) return;
    const char* site = current_source_line().text;
    for_each_tensor(arguments, [&](const at::Tensor& tensor, size_t index) {
      const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
      if (has_pinned_storage(tensor))
        sanitizer->host_uses(name_, site, Access::of(tensor, alias && alias->isWrite()).as_use());
    });
  }

  const char* name_;
  bool composite_;
  bool on_card_;
  std::vector<const DocumentedLimit*> limits_;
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

}  // namespace

void observe_operators() {
  if (!checks_card() && !runtime::Runtime::settings().sanitize) return;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::map<std::pair<std::string, DispatchKey>, torch::Library*> libraries;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    const std::string scope(name.getNamespace().value_or(""));
    if (!op || (scope != "aten" && scope != "npu")) continue;
    if (op->hasKernelForDispatchKey(DispatchKey::BackendSelect) || touches_only_metadata(*op)) continue;

    const bool composite = op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
                           !op->hasKernelForDispatchKey(DispatchKey::PrivateUse1);
    if (composite && !Observer(*op, true).has_limits()) continue;
    for (const DispatchKey key : composite
                                     ? std::vector{DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}
                                     : std::vector{DispatchKey::BackendSelect}) {
      torch::Library*& library = libraries[{scope, key}];
      if (library == nullptr) library = &kernel_library(scope.c_str(), key);
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Observer>(*op, composite)));
    }
  }
}

void note_if_fallback(const OperatorInfo& info) {
  if (!checks_card() || enclosing_card_kernels > 0 || card_has_kernel(info.op)) return;
  // A card runs the composite kernel where there is one.
  if (info.op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
      info.op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) {
    return;
  }
  note_finding(runtime::Rule::kCpuFallback, info.name,
               "The vendor lists no kernel, so a card would run it on the CPU.");
}

}  // namespace anypu::npu
