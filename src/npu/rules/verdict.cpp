#include "npu/rules/verdict.h"

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "npu/errors.h"
#include "npu/findings/findings.h"
#include "npu/handles.h"
#include "npu/rules/arguments.h"

namespace anypu::npu {
namespace {

constinit thread_local bool inside_card_kernel = false;

// Filled while the device is switched on, and only read afterwards.
auto& planned_operators = *new std::unordered_set<c10::OperatorName>();

const OperatorRules& rules_of(const OperatorInfo& info) {
  static std::mutex mutex;
  static auto& known = *new std::unordered_map<const OperatorInfo*, OperatorRules>();
  const std::lock_guard lock(mutex);
  return known.try_emplace(&info, info.op).first->second;
}

bool falls_back_to_cpu(const c10::OperatorHandle& op, const OperatorRules& rules) {
  // A card runs the composite kernel where there is one.
  return chip().has_kernel_list && !rules.on_card &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

}  // namespace

Verdict::Verdict(const OperatorInfo& info, c10::ArrayRef<c10::IValue> arguments) {
  if (!checks_calls()) return;
  const OperatorRules& rules = rules_of(info);
  // A kernel that is written by hand may end in run_operator, and the observer has judged its call.
  const bool is_observed =
      info.op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) && !is_planned(info.op);
  if (!is_observed && rules.reads_past_signature) {
    open_rules_ = &rules;
  } else if (!is_observed) {
    *this = Verdict(rules, info.schema, arguments);
  }
  if (collecting_findings() && falls_back_to_cpu(info.op, rules)) {
    breaches_.push_back(
        {chip::Effect::kCpuFallback, "The vendor lists no kernel, so a card would run it on the CPU."});
  }
}

Verdict::Verdict(const OperatorRules& rules, const c10::FunctionSchema& schema,
                 c10::ArrayRef<c10::IValue> arguments) {
  for (const chip::CallRule* rule : rules.rules) {
    if (auto complaint = rule->complaint(arguments_by_name(schema, arguments)))
      breaches_.push_back({rule->effect, std::move(*complaint)});
  }
}

void Verdict::deliver_breaches(const c10::FunctionSchema& schema,
                               c10::ArrayRef<c10::IValue> arguments) const {
  if (inside_card_kernel) return;
  if (open_rules_ != nullptr) Verdict(*open_rules_, schema, arguments).deliver(schema, arguments);
  for (const auto& [effect, detail] : breaches_) {
    const std::string name = c10::toString(schema.operator_name());
    TORCH_CHECK(effect != chip::Effect::kRaises, chip().name, " cannot run ", name, ": ", detail,
                ops_error(ErrorCode::kNotSupported));
    const bool falls_back = effect == chip::Effect::kCpuFallback;
    note_finding(falls_back ? runtime::Rule::kCpuFallback : runtime::Rule::kDocumentedLimit, name, detail);
  }
}

void mark_as_planned(const c10::OperatorHandle& op) {
  if (checks_calls()) planned_operators.insert(op.operator_name());
}

bool is_planned(const c10::OperatorHandle& op) { return planned_operators.contains(op.operator_name()); }

CardKernelScope::CardKernelScope(bool on_card) : outer_(inside_card_kernel) { inside_card_kernel |= on_card; }

CardKernelScope::~CardKernelScope() { inside_card_kernel = outer_; }

bool CardKernelScope::is_entered() { return inside_card_kernel; }

}  // namespace anypu::npu
