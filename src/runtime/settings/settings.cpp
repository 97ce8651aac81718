#include "runtime/settings/settings.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <unistd.h>

#include "base/error.h"
#include "base/system.h"
#include "base/text.h"
#include "runtime/memory/allocator_options.h"
#include "runtime/settings/report_paths.h"

namespace anypu::runtime {
namespace {

std::string read_devices(std::string_view text, Settings& settings) {
  settings.devices = parse_number<int>(text).value_or(0);
  if (settings.devices >= 1 && settings.devices <= kMaxDevices) return "";
  return "a whole number from 1 to " + std::to_string(kMaxDevices);
}

std::string read_memory(std::string_view text, Settings& settings) {
  settings.memory = parse_size(text);
  if (settings.memory >= 2ULL << 20 && settings.memory <= 1ULL << 40) return "";
  return "a size from 2MiB to 1TiB, such as 16GiB";
}

std::string read_chip(std::string_view text, Settings& settings) {
  settings.chip = chip::find_chip(text);
  return settings.chip != nullptr ? "" : "A2, A3, 310P, 950, generic or a model that `anypu chips` lists";
}

std::string read_executor(std::string_view text, Settings& settings) {
  const std::string name = lower(trim(text));
  settings.on_gpu = name == "cuda";
  return settings.on_gpu || name == "cpu" ? "" : "cpu or cuda";
}

template <bool Settings::* Member>
std::string read_switch(std::string_view text, Settings& settings) {
  const auto value = parse_switch(text);
  settings.*Member = value.value_or(false);
  return value ? "" : "1 or 0";
}

std::string read_shuffle(std::string_view text, Settings& settings) {
  settings.shuffle_seed = parse_number<uint64_t>(text);
  return settings.shuffle_seed ? "" : "a seed, which is a whole number from 0";
}

std::string read_levels(std::string_view text, Settings& settings) {
  settings.fail_on.clear();
  for (const std::string_view item : split(text, ',')) {
    const auto level = find_level(item);
    if (!level) return "refused, differs, slow or doubtful, or several of them between commas";
    settings.fail_on.insert(*level);
  }
  return "";
}

std::string allowance_choices() {
  std::string names = "RULE[:OPERATOR][@FILES], where RULE is any";
  for (const RuleInfo& info : all_rules()) names.append(", ").append(info.name);
  return names;
}

std::string read_allowed(std::string_view text, Settings& settings) {
  settings.allowed.clear();
  for (const std::string_view item : split(text, ',')) {
    const auto allowance = Allowance::parse(item);
    if (!allowance) return allowance_choices();
    settings.allowed.push_back(*allowance);
  }
  return "";
}

std::string read_baseline(std::string_view text, Settings& settings) {
  std::error_code ignored;
  settings.baseline_path = std::filesystem::absolute(trim(text), ignored);
  if (text.find('\0') != std::string_view::npos ||
      !std::filesystem::is_regular_file(settings.baseline_path, ignored) ||
      access(settings.baseline_path.c_str(), R_OK) != 0) {
    return "a file that exists and can be read";
  }
  auto baseline = Baseline::parse(read_system_file(settings.baseline_path));
  if (!baseline) return "a report that --report FILE.json wrote";
  settings.baseline = std::move(*baseline);
  return "";
}

// Permissions do not tell: root has them all, even in /proc.
bool can_create_files_in(const std::filesystem::path& folder) {
  std::string name = folder / ".anypu-XXXXXX";
  const int descriptor = mkstemp(name.data());
  if (descriptor < 0) return false;
  unlink(name.c_str());
  close(descriptor);
  return true;
}

std::string read_reports(std::string_view text, Settings& settings) {
  settings.reports.clear();
  for (const std::string& typed : split_report_paths(text)) {
    std::error_code ignored;
    const auto path = std::filesystem::absolute(typed, ignored);
    if (typed.find('\0') != std::string::npos || !report_format(typed) ||
        !std::filesystem::is_directory(path.parent_path(), ignored)) {
      return "a .html, .md, .sarif or .json file in a folder that exists";
    }
    if (std::filesystem::is_directory(path, ignored) || !can_create_files_in(path.parent_path()))
      return "a file that can be written";
    settings.reports.push_back(path);
  }
  return "";
}

void settle_baseline(Settings& settings) {
  if (settings.baseline_path.empty()) return;
  for (const std::string& report : settings.reports) {
    std::error_code ignored;
    if (std::filesystem::equivalent(report, settings.baseline_path, ignored))
      throw OptionError("the baseline must not be a report of the same run, which would replace it");
  }
  // Otherwise a job that names only a baseline could never fail.
  if (settings.fail_on.empty() && !settings.strict) settings.fail_on = {Level::kRefused};
}

void settle_dry_run(Settings& settings) {
  if (!settings.dry_run) return;
  if (settings.on_gpu) throw OptionError("a dry run computes next to nothing, so it cannot be on cuda");
  const std::string played = variable("_ANYPU_PLAYED").value_or("");
  for (const std::string_view item : split(played, ',')) {
    if (const auto rank = parse_number<int64_t>(item)) settings.played_ranks.insert(*rank);
  }
}

constexpr std::array kOptions{
    Option{"devices", "N", "how many devices there are (default: 1, or --nproc)", read_devices},
    Option{"memory", "SIZE", "each device's memory, such as 16GiB (default: the chip's)", read_memory},
    Option{"chip", "NAME", "such as Ascend910B3 (default), A3, 310P or 950; `anypu chips` lists them",
           read_chip},
    Option{"on", "cpu|cuda", "what the devices compute on (default: cpu)", read_executor},
    Option{"sanitize", "", "raise on stream races, and poison fresh memory",
           read_switch<&Settings::sanitize>},
    Option{"shuffle", "SEED", "run queued work late, in a legal order drawn from the seed", read_shuffle},
    Option{"fail-on", "LEVEL[,LEVEL]", "raise on findings of these levels: refused, differs, slow, doubtful",
           read_levels, true},
    Option{"strict", "", "raise on refusals, CPU fallbacks, documented limits and float64 casts",
           read_switch<&Settings::strict>},
    Option{"allow", "RULE[:OP][@FILES]", "let these findings or races pass; may be repeated", read_allowed,
           true},
    Option{"baseline", "FILE", "let the findings of this earlier JSON report pass, and raise on new ones",
           read_baseline},
    Option{"report", "FILE", "write a report as .html, .md, .sarif or .json; may be repeated", read_reports,
           true},
    Option{"dry-run", "", "run at full size without computing, and tell whether the job fits",
           read_switch<&Settings::dry_run>},
};

[[noreturn]] void refuse(std::string_view label, std::string_view text, std::string_view choices) {
  throw OptionError(std::string(label) + " must be " + std::string(choices) + ", not " + quote(text));
}

int read_level(const std::string& name, int fallback, int highest, std::string_view choices) {
  const auto text = variable(name);
  if (!text) return fallback;
  const int level = parse_number<int>(*text).value_or(-1);
  if (level < 0 || level > highest) refuse(name, *text, choices);
  return level;
}

}  // namespace

Exemption Settings::exemption(const Finding& finding) const {
  if (std::ranges::any_of(allowed, [&](const Allowance& allowance) { return allowance.matches(finding); }))
    return Exemption::kAllowed;
  return baseline.contains(finding) ? Exemption::kInBaseline : Exemption::kNone;
}

std::string Option::variable_name() const {
  std::string result = "ANYPU_";
  for (const unsigned char c : name) result += c == '-' ? '_' : static_cast<char>(std::toupper(c));
  return result;
}

std::span<const Option> options() { return kOptions; }

Settings read_settings(const OptionValues& given, std::string_view prefix) {
  for (const auto& [name, text] : given) {
    if (std::ranges::find(kOptions, name, &Option::name) == kOptions.end()) {
      throw OptionError("there is no option " + quote(name));
    }
  }
  Settings settings;
  for (const Option& option : kOptions) {
    const auto entry = given.find(std::string(option.name));
    const bool is_given = entry != given.end();
    const auto text = is_given ? entry->second : variable(option.variable_name());
    if (!text) continue;
    const std::string choices = option.read(*text, settings);
    if (choices.empty()) continue;
    refuse(is_given ? std::string(prefix).append(option.name) : option.variable_name(), *text, choices);
  }
  settle_baseline(settings);
  settle_dry_run(settings);
  settings.steps = parse_number<int64_t>(variable("_ANYPU_STEPS").value_or(""));
  const bool blocking = read_level("ASCEND_LAUNCH_BLOCKING", 0, 1, "0 or 1") == 1;
  const bool queued = read_level("TASK_QUEUE_ENABLE", 1, 2, "0, 1 or 2") != 0;
  settings.blocking = blocking || !queued;
  // The device reads it again when it starts. See Note [A card's start].
  const auto allocator =
      parse_allocator_options(variable("PYTORCH_NPU_ALLOC_CONF").value_or(""), AllocatorText::kVariable);
  if (!allocator.errors.empty()) throw OptionError("PYTORCH_NPU_ALLOC_CONF: " + allocator.errors.front());
  // As with the vendor, any value counts.
  settings.sanitize |= variable("TORCH_NPU_SANITIZER").has_value();
  return settings;
}

std::vector<int> visible_devices(const char* list, int devices) {
  std::vector<int> visible;
  if (list == nullptr) {
    visible.resize(devices);
    std::iota(visible.begin(), visible.end(), 0);
    return visible;
  }
  for (const std::string_view spaced : split(list, ',')) {
    const std::string_view item = trim(spaced);
    const std::string_view digits = item.substr(0, item.find_first_not_of("0123456789"));
    const auto index = parse_number<int>(digits);
    if (!index || *index >= devices) break;
    if (!visible.empty() && *index <= visible.back()) return {};
    visible.push_back(*index);
    if (digits.size() < item.size()) break;
  }
  return visible;
}

int count_visible_devices(const char* list, int devices) {
  return list == nullptr ? devices : static_cast<int>(visible_devices(list, devices).size());
}

}  // namespace anypu::runtime
