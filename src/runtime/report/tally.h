#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// A tally is a temporary file to which each process of a run appends what it has called on the device.
// Whoever began the run reads it, since no process alone can tell that an operator was never called.
namespace anypu::runtime {

// kSubstitute is a substitute's function on the host, and no call on the device. Its operators are kVendor.
enum class CallKind { kPyTorch, kVendor, kCollective, kSubstitute };

std::string_view call_kind_name(CallKind kind);
CallKind call_kind_named(std::string_view name);

struct TalliedCalls {
  CallKind kind;
  std::string_view operation;
  int64_t count;
};

// A tally that is gone has no reader any more, and is passed over.
void append_to_tallies(std::span<const std::string> paths, const std::string& test,
                       std::span<const TalliedCalls> calls);

// The names in a list of --expect. Throws OptionError, which names the option as `label`.
std::vector<std::string> read_expectations(std::string_view list, std::string_view label);

class Tally {
 public:
  // Reads the file from that byte on, and only one test's calls if one is named.
  explicit Tally(const std::string& path, int64_t offset = 0, const std::optional<std::string>& test = {});

  // One sentence on what ran. `tests` is how many tests there were, or 0.
  std::string summary(int64_t tests = 0) const;
  // Empty if each was called. Otherwise it says which were not, and what ran.
  std::string unmet(const std::vector<std::string>& expectations) const;

 private:
  std::string list_of(CallKind kind) const;
  // Starts with a semicolon, or is empty.
  std::string list_of_substitutes() const;

  std::map<std::pair<CallKind, std::string>, int64_t> calls_;
  std::set<std::string> tests_;
};

}  // namespace anypu::runtime
