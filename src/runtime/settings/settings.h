#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chip/chip.h"
#include "runtime/settings/baseline.h"
#include "runtime/settings/finding.h"

namespace anypu::runtime {

inline constexpr int kMaxDevices = 32;

// How the device was asked to behave.
struct Settings {
  int devices = 1;
  const chip::Chip* chip = &chip::chips().front();
  std::optional<uint64_t> memory;
  // Read only to choose the executor. Other code asks that what it can do.
  bool on_gpu = false;
  // ASCEND_LAUNCH_BLOCKING=1 or TASK_QUEUE_ENABLE=0: operators finish before their call returns.
  bool blocking = false;
  bool sanitize = false;
  bool dry_run = false;
  // Of a job whose other ranks do not run, or empty. `anypu run --world` sets _ANYPU_PLAYED.
  std::set<int64_t> played_ranks;
  // The optimizer steps after which a Python program is ended.
  std::optional<int64_t> steps;
  std::optional<uint64_t> shuffle_seed;
  std::set<Level> fail_on;
  bool strict = false;
  std::vector<Allowance> allowed;
  // Paths are absolute.
  std::string baseline_path;
  Baseline baseline;
  std::vector<std::string> reports;

  Exemption exemption(const Finding& finding) const;

  uint64_t capacity() const { return memory.value_or(chip->memory); }
  bool operator==(const Settings&) const = default;
};

// One option of the command line, the ANYPU_* variables and enable().
struct Option {
  std::string_view name;
  // Empty for a switch.
  std::string_view placeholder;
  std::string_view help;
  // Returns the valid choices if the text is none of them, else nothing.
  std::string (*read)(std::string_view text, Settings& settings);
  // Giving it again adds to its list, whose items stand between commas.
  bool is_list = false;

  std::string variable_name() const;
};
std::span<const Option> options();

// Option names and their values as typed.
using OptionValues = std::map<std::string, std::string>;

// Reads the given values, and the environment for the rest. Errors show a given option as `prefix` and its
// name. Throws OptionError.
Settings read_settings(const OptionValues& given = {}, std::string_view prefix = "");

// Which of the devices ASCEND_RT_VISIBLE_DEVICES leaves, by the vendor's rules. Null means unset.
std::vector<int> visible_devices(const char* list, int devices);
int count_visible_devices(const char* list, int devices);

}  // namespace anypu::runtime
