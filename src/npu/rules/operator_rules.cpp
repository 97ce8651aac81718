#include "npu/rules/operator_rules.h"

#include "npu/findings/findings.h"
#include "npu/handles.h"
#include "npu/rules/arguments.h"

namespace anypu::npu {
namespace {

bool is_in_force(const chip::CallRule& rule) {
  return rule.effect == chip::Effect::kRaises ||
         (rule.effect != chip::Effect::kNone && is_wanted(rule_of(rule)));
}

bool has_kernel_on_card(const c10::OperatorHandle& op, chip::Kernel listed) {
  const bool has_npu_kernel = op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1);
  // Older releases of PyTorch leave FSDP2's copies to each back end, and the vendor's package supplies them.
  if (op.operator_name().name.starts_with("fsdp::")) return true;
  if (!op.operator_name().name.starts_with("aten::")) return has_npu_kernel;
  if (listed != chip::Kernel::kNone) return listed != chip::Kernel::kInParts;
  return has_npu_kernel && !op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

}  // namespace

const chip::Rulebook& rulebook() {
  static const auto& tables = *new chip::Rulebook(chip::installed_folders(), chip().name);
  return tables;
}

runtime::Rule rule_of(const chip::CallRule& rule) {
  switch (rule.effect) {
    case chip::Effect::kDocumentedLimit:
      return runtime::Rule::kDocumentedLimit;
    case chip::Effect::kCpuFallback:
      return runtime::Rule::kCpuFallback;
    case chip::Effect::kDiffers:
      return runtime::Rule::kOtherResult;
    case chip::Effect::kSlow:
      return runtime::Rule::kSlowKernel;
    case chip::Effect::kDoubtful:
      return runtime::Rule::kUnconfirmedLimit;
    default:
      if (rule.row.table->name == "dtypes") return runtime::Rule::kUnsupportedDtype;
      return rule.names.empty() ? runtime::Rule::kMissingKernel : runtime::Rule::kKernelLimit;
  }
}

bool checks_calls() { return !chip().series.empty(); }

bool reads_past_signature(const chip::CallRule& rule, const c10::FunctionSchema& schema) {
  return std::ranges::any_of(rule.names, [&](std::string_view name) {
    const auto index = schema.argumentIndexWithName(name);
    return index ? holds_reals(schema.arguments()[*index].type()) : name == chip::kCompatibleImpl;
  });
}

OperatorRules::OperatorRules(const c10::OperatorHandle& op) {
  const auto& [name, overload] = op.operator_name();
  const chip::Kernel listed = rulebook().kernel_for(name, overload);
  const auto all_rules = rulebook().rules_for(name, overload);
  on_card = has_kernel_on_card(op, listed);
  runs_in_parts = listed == chip::Kernel::kInParts;
  is_singled_out = !all_rules.empty() || listed == chip::Kernel::kThisOverload;
  const c10::FunctionSchema& schema = op.schema();
  const auto is_missing = [&](std::string_view argument) {
    return !chip::is_about_the_call(argument) && !schema.argumentIndexWithName(argument);
  };
  for (const chip::CallRule* rule : all_rules) {
    if (!is_in_force(*rule)) continue;
    if (const auto missing = std::ranges::find_if(rule->names, is_missing); missing != rule->names.end()) {
      // A row for all overloads is about those that have its arguments.
      if (rule->row["operator"].ends_with('*')) continue;
      TORCH_WARN(rule->row.origin(), " is not checked: ", op.operator_name(), " has no argument '", *missing,
                 "' in this PyTorch.");
      continue;
    }
    rules.push_back(rule);
  }
}

}  // namespace anypu::npu
