#include "runtime/report/tally.h"

#include <algorithm>
#include <array>
#include <fcntl.h>
#include <fstream>
#include <tuple>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "runtime/report/substitutes.h"
#include "runtime/report/wording.h"
#include "runtime/settings/finding.h"

namespace anypu::runtime {
namespace {

constexpr std::array<std::string_view, 4> kCallKindNames{"pytorch", "vendor", "collective", "substitute"};
constexpr std::string_view kAnyOperator = "any";

// People copy the name from the call.
std::string_view without_module(std::string_view name) {
  for (const std::string_view module :
       {"torch_npu.", "torch.ops.npu.", "torch.ops.aten.", "torch.distributed.", "dist.", "torch."}) {
    if (name.starts_with(module)) return name.substr(module.size());
  }
  return name;
}

}  // namespace

std::string_view call_kind_name(CallKind kind) { return kCallKindNames.at(static_cast<size_t>(kind)); }

CallKind call_kind_named(std::string_view name) {
  const auto found = std::ranges::find(kCallKindNames, name);
  return found == kCallKindNames.end() ? CallKind::kPyTorch
                                       : static_cast<CallKind>(found - kCallKindNames.begin());
}

void append_to_tallies(std::span<const std::string> paths, const std::string& test,
                       std::span<const TalliedCalls> calls) {
  if (paths.empty()) return;
  Json::Array rows;
  for (const TalliedCalls& each : calls)
    rows.push_back(Json::array({call_kind_name(each.kind), each.operation, each.count}));
  const std::string line = Json::array({test, std::move(rows)}).dump() + "\n";
  for (const std::string& path : paths) {
    // One write keeps the line whole among those of other processes.
    const Descriptor file(open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
    if (file) std::ignore = write(file.get(), line.data(), line.size());
  }
}

std::vector<std::string> read_expectations(std::string_view list, std::string_view label) {
  std::vector<std::string> names;
  for (const std::string_view item : split(list, ',')) {
    const std::string name(without_module(lower(trim(item))));
    if (name.empty() ||
        name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_:.") != std::string::npos) {
      throw OptionError(std::string(label) +
                        " must be any, or operators such as npu_swiglu or all_reduce between commas, not " +
                        quote(list));
    }
    names.push_back(name);
  }
  return names;
}

Tally::Tally(const std::string& path, int64_t offset, const std::optional<std::string>& test) {
  std::ifstream file(path);
  file.seekg(offset);
  for (std::string line; std::getline(file, line);) {
    const Json entry = Json::parse(line).value_or(Json());
    const std::string& its_test = entry.at(0).text();
    if (test && its_test != trim(*test)) continue;
    if (!its_test.empty()) tests_.insert(its_test);
    for (const Json& row : entry.at(1).items())
      calls_[{call_kind_named(row.at(0).text()), row.at(1).text()}] += row.at(2).number();
  }
}

std::string Tally::list_of(CallKind kind) const {
  constexpr size_t kMostNames = 6;
  std::vector<std::pair<int64_t, std::string_view>> most_called;
  for (const auto& [key, count] : calls_) {
    if (key.first == kind && substitute_of(key.second) == nullptr)
      most_called.emplace_back(-count, without_namespace(key.second));
  }
  std::ranges::sort(most_called);
  std::vector<std::string> names;
  names.reserve(most_called.size());
  for (const auto& [negated, name] : most_called)
    names.push_back(std::string(name) + " (" + with_commas(-negated) + ")");
  return names.empty() ? "none" : first_few(names, kMostNames);
}

std::string Tally::list_of_substitutes() const {
  std::map<std::string_view, int64_t> totals;
  for (const auto& [key, count] : calls_) {
    if (const Substitute* substitute = substitute_of(key.second)) totals[substitute->name] += count;
  }
  std::vector<std::string> names;
  names.reserve(totals.size());
  for (const auto& [name, count] : totals)
    names.push_back(std::string(name) + " (" + with_commas(count) + ")");
  return names.empty() ? "" : "; substitutes: " + first_few(names, names.size());
}

std::string Tally::summary(int64_t tests) const {
  int64_t total = 0;
  for (const auto& [key, count] : calls_) total += key.first == CallKind::kSubstitute ? 0 : count;
  if (total == 0) return "nothing ran on the npu device" + list_of_substitutes() + ".";
  // The tests of a pytest that a test starts are in the tally too.
  const int64_t using_it = std::min<int64_t>(std::ssize(tests_), tests);
  const std::string in_tests =
      tests > 0 ? " in " + with_commas(using_it) + " of " + counted(tests, "test") : "";
  return counted(total, "call") + " on the npu device" + in_tests +
         "; vendor operators: " + list_of(CallKind::kVendor) +
         "; collectives: " + list_of(CallKind::kCollective) + list_of_substitutes() + ".";
}

std::string Tally::unmet(const std::vector<std::string>& expectations) const {
  std::vector<std::string> missing;
  for (const std::string& name : expectations) {
    const auto is_meant = [&](const auto& entry) {
      const auto& [kind, operation] = entry.first;
      if (name == kAnyOperator) return kind != CallKind::kSubstitute;
      const Substitute* substitute = substitute_of(operation);
      return names_operator(name, operation) || (substitute != nullptr && lower(substitute->name) == name);
    };
    if (std::ranges::none_of(calls_, is_meant))
      missing.push_back(name == kAnyOperator ? "any operator" : name);
  }
  if (missing.empty()) return "";
  const std::string text = "expected a call of " + first_few(missing, missing.size()) + ", but ";
  if (calls_.empty()) return text + summary();
  return text + "there was none on the npu device. Vendor operators that ran: " + list_of(CallKind::kVendor) +
         ". Collectives: " + list_of(CallKind::kCollective) +
         ". PyTorch's operators: " + list_of(CallKind::kPyTorch) + list_of_substitutes() + ".";
}

}  // namespace anypu::runtime
