#include "vendor_ops/framework/limits.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <optional>

#include <c10/util/hash.h>

#include "base/text.h"
#include "chip/rulebook.h"
#include "npu/handles.h"
#include "npu/rules/arguments.h"
#include "npu/rules/format_rules.h"

namespace anypu::vendor_ops {
namespace {

// A hash of all that a limit can ask about.
class CallSignature {
 public:
  explicit CallSignature(const Call& call) {
    mix(reinterpret_cast<uintptr_t>(call.overload));
    for (const c10::IValue& value : call.arguments) add(value);
  }

  uint64_t hash = 0;
  // A trace's sizes may be symbols.
  bool is_complete = true;

 private:
  void mix(uint64_t word) { hash = c10::twang_mix64(std::rotl(hash, 1) ^ word); }

  void add(const c10::IValue& value) {
    if (value.isTensor()) {
      add_tensor(value.toTensor());
    } else if (value.isList()) {
      mix(value.toListRef().size());
      for (const c10::IValue& member : value.toListRef()) add(member);
    } else if (value.isString()) {
      mix(std::hash<std::string>()(value.toStringRef()));
    } else if (value.isDouble()) {
      mix(std::bit_cast<uint64_t>(value.toDouble()));
    } else if (value.isInt() || value.isBool()) {
      mix(value.isInt() ? value.toInt() : int64_t{value.toBool()});
    } else {
      is_complete &= value.isNone();
      mix(std::numeric_limits<int64_t>::min());
    }
  }

  void add_tensor(const Tensor& tensor) {
    if (!tensor.defined()) return mix(0);
    is_complete &= !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
    if (!is_complete) return;
    mix(static_cast<uint64_t>(tensor.scalar_type()) << 8 | tensor.dim());
    for (const int64_t size : tensor.sizes()) mix(size);
    for (const int64_t stride : tensor.strides()) mix(stride);
    if (npu::formats_matter()) mix(npu::private_format_of(tensor).value_or(0));
  }
};

bool names_overload(std::string_view cell, const Overload& overload, bool backward) {
  std::string_view name = overload.schema.name();
  if (name.starts_with("npu::")) name.remove_prefix(std::size("npu::") - 1);
  const std::string& own = overload.schema.overload_name();
  const std::string part = backward ? "backward" : own.empty() ? "default" : own;
  return (cell == name && !backward) || cell == c10::str(name, ".", part);
}

Limit read_limit(const chip::Row& row, const Overload& overload) {
  const auto rule = runtime::find_rule(row["rule"]);
  if (!rule) row.refuse("there is no rule " + quote(row["rule"]));
  const chip::RowError error = chip::read_error(row);
  return {chip::Condition(row["crossed_if"]),
          {.rule = *rule,
           .operation = overload.name,
           .card_does = std::string(row["limit"]),
           .chips = chip::joined(chip::words_of(row["series"])),
           .evidence = std::string(row["source"]),
           .instead = std::string(row["instead"]),
           .error = {.module = error.module, .code = error.code, .words = error.words},
           .always_raises = std::string_view(overload.row.beyond_limits) == "raise" &&
                            runtime::rule_info(*rule).level == runtime::Level::kRefused}};
}

std::optional<Limit> missing_kernel(const Overload& overload) {
  const std::string_view elsewhere = overload.row.elsewhere;
  const std::vector<std::string_view> series = split(overload.row.chips, ',');
  if (elsewhere.empty() || std::ranges::count(series, npu::chip().series) > 0) return std::nullopt;
  return Limit{chip::Condition("True"),
               {.rule = runtime::Rule::kMissingKernel,
                .operation = overload.name,
                .card_does = c10::str("Its kernel is for the series ", chip::joined(series), ", and ",
                                      npu::chip().name, " is of ", npu::chip().series, "."),
                .evidence = "the kernel's definition, or its wrapper in Ascend/op-plugin",
                .instead = "Compute it with PyTorch's operators on this chip.",
                .always_raises = elsewhere == "raise"}};
}

// Whether none was crossed.
bool note_crossed(const std::vector<Limit>& limits, const Call& call) {
  const Overload& overload = *call.overload;
  const chip::Arguments given = npu::arguments_by_name(overload.schema, call.arguments);
  std::optional<Facts> facts;
  const chip::Arguments arguments = [&](std::string_view name) -> chip::Value {
    if (name == chip::kAllTensors || overload.find(name) != kNoArgument) return given(name);
    if (name == "vector_cores") return fact(npu::chip().vector_cores);
    if (!facts) facts = overload.definition.facts ? overload.definition.facts(call) : Facts();
    const auto found = std::ranges::find(*facts, name, &Facts::value_type::first);
    TORCH_CHECK(found != facts->end(), "a limit of ", overload.name, " names '", name,
                "', which is neither an argument nor a fact");
    return found->second;
  };
  bool is_within = true;
  for (const Limit& limit : limits) {
    if (!limit.crossed_if.holds(arguments)) continue;
    is_within = false;
    npu::note_finding(limit.finding);
  }
  return is_within;
}

}  // namespace

Limits read_limits(const Overload& overload) {
  static const auto& rows =
      *new std::vector<chip::Row>(chip::installed_folders().rows(npu::chip().name, "vendor_limits"));
  Limits limits;
  if (!npu::chip().is_card()) return limits;
  if (auto missing = missing_kernel(overload)) limits.at_call.push_back(std::move(*missing));
  for (const chip::Row& row : rows) {
    for (const bool backward : {false, true}) {
      if (!names_overload(row["operator"], overload, backward)) continue;
      Limit limit = read_limit(row, overload);
      if (limit.finding.always_raises || npu::is_wanted(limit.finding.rule))
        (backward ? limits.at_backward : limits.at_call).push_back(std::move(limit));
    }
  }
  return limits;
}

void check_limits(const Call& call) {
  const Overload& overload = *call.overload;
  if (npu::formats_matter()) npu::check_formats(overload.schema, call.arguments);
  const std::vector<Limit>& limits = overload.limits().at_call;
  if (limits.empty()) return;

  // The signatures of recent calls that crossed nothing.
  static constinit thread_local std::array<uint64_t, 256> passed{};
  const CallSignature signature(call);
  // A communicator's name may come to mean another group.
  const bool can_recur = signature.is_complete && std::ranges::count(overload.roles, Role::kGroup) == 0;
  uint64_t& slot = passed[signature.hash % passed.size()];
  if (can_recur && slot == signature.hash) return;
  if (note_crossed(limits, call) && can_recur) slot = signature.hash;
}

void check_gradient_limits(const Call& call) {
  const std::vector<Limit>& limits = call.overload->limits().at_backward;
  if (!limits.empty()) note_crossed(limits, call);
}

}  // namespace anypu::vendor_ops
