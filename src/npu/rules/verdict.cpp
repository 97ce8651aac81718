#include "npu/rules/verdict.h"

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "npu/handles.h"
#include "npu/rules/arguments.h"
#include "npu/rules/card_scope.h"
#include "npu/rules/compile_mode.h"
#include "npu/rules/cpu_fallback.h"

namespace anypu::npu {
namespace {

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
  return chip().has_kernel_list && !rules.on_card && !rules.runs_in_parts &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

}  // namespace

Verdict::Verdict(const OperatorInfo& info, c10::ArrayRef<c10::IValue> arguments) {
  if (!checks_calls()) return;
  const OperatorRules& rules = rules_of(info);
  if (falls_back_to_cpu(info.op, rules)) breaches_.push_back({fallback_of(info.name)});
  // A kernel that is written by hand may end in run_operator, and the observer has judged its call.
  if (info.op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) && !is_planned(info.op)) return;
  const chip::Arguments in_signature = arguments_by_name(info.schema, arguments, /*only_signature=*/true);
  for (const chip::CallRule* rule : rules.rules) {
    if (rule->reads_requires_grad ||
        (reads_past_signature(*rule, info.schema) && !rule->is_kept(in_signature))) {
      open_rules_.push_back(rule);
    } else {
      judge(*rule, info.schema, in_signature);
    }
  }
}

Verdict::Verdict(c10::ArrayRef<const chip::CallRule*> rules, const c10::FunctionSchema& schema,
                 c10::ArrayRef<c10::IValue> arguments) {
  for (const chip::CallRule* rule : rules) judge(*rule, schema, arguments_by_name(schema, arguments));
}

void Verdict::judge(const chip::CallRule& rule, const c10::FunctionSchema& schema,
                    const chip::Arguments& arguments) {
  auto complaint = rule.complaint(arguments);
  // A kernel stops at its first failed check.
  const auto is_like_it = [&](const Breach& other) {
    return other.finding.rule == rule_of(rule) && rule.effect != chip::Effect::kRaises;
  };
  if (!complaint || std::ranges::any_of(breaches_, is_like_it)) return;
  const std::string_view series = rule.row["series"];
  breaches_.push_back({{.rule = rule_of(rule),
                        .operation = c10::toString(schema.operator_name()),
                        .card_does = std::move(complaint->what),
                        .chips = series.empty() ? "all" : chip::joined(chip::words_of(series)),
                        .evidence = std::string(rule.row["source"]),
                        .instead = std::move(complaint->instead),
                        .error = {.module = complaint->error.module,
                                  .code = complaint->error.code,
                                  .words = std::move(complaint->error.words)},
                        .always_raises = rule.effect == chip::Effect::kRaises},
                       &rule});
}

void Verdict::deliver_breaches(const c10::FunctionSchema& schema,
                               c10::ArrayRef<c10::IValue> arguments) const {
  if (is_hidden_from_card()) return;
  if (!open_rules_.empty()) Verdict(open_rules_, schema, arguments).deliver(schema, arguments);
  for (const auto& [finding, rule] : breaches_) {
    if (rule != nullptr && rule->effect == chip::Effect::kRefused && !holds_in_this_mode(*rule)) {
      CardFinding doubt = finding;
      doubt.rule = runtime::Rule::kUnconfirmedLimit;
      doubt.card_does += " That holds for prebuilt kernels, and jit_compile is on.";
      note_finding(doubt);
      continue;
    }
    note_finding(finding);
    if (rule == nullptr) warn_of_fallback_once(finding.operation, "will fall back to run on the CPU");
  }
}

void mark_as_planned(const c10::OperatorHandle& op) {
  if (checks_calls()) planned_operators.insert(op.operator_name());
}

bool is_planned(const c10::OperatorHandle& op) {
  // Its kernel is written by hand, but each copy within a device has a plan, and the rules are about those.
  static const c10::OperatorName kCopy{"aten::copy_", ""};
  return planned_operators.contains(op.operator_name()) || op.operator_name() == kCopy;
}

}  // namespace anypu::npu
