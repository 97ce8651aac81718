#pragma once

#include <array>
#include <string>
#include <string_view>

namespace anypu::runtime {

// The kinds of thing that a report lists. --strict can raise the first kStrictRules of them.
enum class Rule { kCpuFallback, kDocumentedLimit, kFloat64Cast, kHostSync, kRace };
inline constexpr size_t kStrictRules = 3;
inline constexpr std::array<std::string_view, 5> kRuleNames{"cpu-fallback", "documented-limit",
                                                            "float64-cast", "host-sync", "race"};

inline std::string_view rule_name(Rule rule) { return kRuleNames.at(static_cast<size_t>(rule)); }

struct Finding {
  Rule rule;
  std::string operation;
  std::string site;
  std::string detail;

  auto operator<=>(const Finding&) const = default;
};

// One item of --allow. An empty operation matches all.
struct Allowance {
  Rule rule;
  std::string operation;

  bool operator==(const Allowance&) const = default;
  // "gelu", "aten::gelu" and "aten::gelu.out" all match the last.
  bool matches(const Finding& finding) const {
    const std::string_view full = finding.operation;
    const size_t scope = full.find("::");
    const std::string_view unscoped = scope == std::string_view::npos ? full : full.substr(scope + 2);
    const auto names = [&](std::string_view name) {
      return name == operation || name.starts_with(operation + ".");
    };
    return rule == finding.rule && (operation.empty() || names(full) || names(unscoped));
  }
};

}  // namespace anypu::runtime
