#include "runtime/report/report.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "runtime/report/call_counts.h"
#include "runtime/report/report_file.h"
#include "runtime/report/substitutes.h"
#include "runtime/report/waits.h"
#include "runtime/report/wording.h"
#include "runtime/settings/source_place.h"

namespace anypu::runtime {
namespace {

constexpr size_t kMostSamples = 1000;

int rank_of_process() { return parse_number<int>(variable("RANK").value_or("")).value_or(0); }

void thin_out(std::vector<MemorySample>& samples) {
  for (size_t i = 0; i < samples.size(); ++i) {
    if (i % 2 == 0) samples[i / 2] = samples[i];
    samples[i / 2].keep_peaks(samples[i]);
  }
  samples.resize((samples.size() + 1) / 2);
}

bool wait_recurs(const Finding& wait) { return Waits::of_process().steps(wait) >= Waits::kStepsToList; }

Json finding_json(const Finding& finding, int64_t count, Exemption exemption) {
  const SourcePlace& place = place_of(finding.site);
  Json json = Json::object({{"rule", rule_name(finding.rule)},
                            {"level", level_name(rule_info(finding.rule).level)},
                            {"operator", finding.operation},
                            {"line", finding.site},
                            {"file", place.file},
                            {"source", place.source},
                            {"detail", finding.detail},
                            {"chips", finding.chips},
                            {"evidence", finding.evidence},
                            {"instead", finding.instead},
                            {"count", count},
                            {"allowed", exemption != Exemption::kNone},
                            {"in_baseline", exemption == Exemption::kInBaseline}});
  if (finding.rule == Rule::kHostSync) json.add("recurs", wait_recurs(finding));
  return json;
}

Json memory_json(int device, const std::vector<MemorySample>& samples) {
  Json::Array rows;
  for (const MemorySample& sample : samples)
    rows.push_back(
        Json::array({static_cast<int64_t>(sample.seconds * 1000), sample.allocated, sample.reserved}));
  Json json = Json::object({{"device", device}});
  json.add("samples", std::move(rows));
  return json;
}

void add_calls_json(Json& process) {
  const CallCounts::Totals totals = CallCounts::of_process().totals();
  Json::Array calls, tests, substitutes;
  std::map<std::string, int64_t> substituted;
  for (const auto& [key, count] : totals.calls) {
    if (substitute_of(key.operation) != nullptr) substituted[key.operation] += count;
    if (key.kind == CallKind::kSubstitute) continue;
    calls.push_back(Json::object({{"operator", key.operation},
                                  {"kind", call_kind_name(key.kind)},
                                  {"line", key.line},
                                  {"test", key.test},
                                  {"count", count}}));
  }
  for (const auto& [test, count] : totals.by_test)
    tests.push_back(Json::object({{"test", test}, {"count", count}}));
  for (const auto& [operation, count] : substituted) {
    const Substitute& substitute = *substitute_of(operation);
    substitutes.push_back(Json::object({{"substitute", substitute.name},
                                        {"operator", operation},
                                        {"count", count},
                                        {"untested", substitute.untested}}));
  }
  process.add("calls", std::move(calls));
  process.add("tests", std::move(tests));
  process.add("substitutes", std::move(substitutes));
}

}  // namespace

void MemorySample::keep_peaks(const MemorySample& other) {
  allocated = std::max(allocated, other.allocated);
  reserved = std::max(reserved, other.reserved);
}

void Report::add(const Finding& finding, Exemption exemption) {
  {
    const std::lock_guard lock(mutex_);
    Occurrences& occurrences = findings_[finding];
    occurrences.exemption = exemption;
    if (++occurrences.count > 1) return;
  }
  save_if_affordable();
}

void Report::add_memory_sample(int device, int64_t allocated, int64_t reserved) {
  const std::lock_guard lock(mutex_);
  if (reserved == 0 && !memory_.contains(device)) return;
  const MemorySample sample{std::chrono::duration<double>(Clock::now() - start_).count(), allocated,
                            reserved};
  auto& samples = memory_[device];
  if (!samples.empty() && sample.seconds - samples.back().seconds < seconds_per_sample_) {
    return samples.back().keep_peaks(sample);
  }
  samples.push_back(sample);
  if (samples.size() < kMostSamples) return;
  for (auto& [index, series] : memory_) thin_out(series);
  seconds_per_sample_ = 2 * sample.seconds / kMostSamples;
}

Json describe_process(const Settings& settings) {
  return Json::object({{"rank", rank_of_process()},
                       {"chip", settings.chip->name},
                       {"capacity", static_cast<int64_t>(settings.capacity())},
                       {"sanitized", settings.sanitize}});
}

Json Report::to_json() const {
  Json process = describe_process(settings_);
  if (settings_.dry_run) process.add("dry_run", dry_run_());
  Json::Array findings, memory;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [finding, seen] : findings_)
      findings.push_back(finding_json(finding, seen.count, seen.exemption));
    for (const auto& [device, samples] : memory_) memory.push_back(memory_json(device, samples));
  }
  process.add("findings", std::move(findings));
  process.add("memory", std::move(memory));
  add_calls_json(process);
  return process;
}

void Report::save() {
  const std::lock_guard saving(saving_mutex_);
  const Clock::time_point began = Clock::now();
  update_report_files(settings_.reports, to_json().dump());
  const std::lock_guard lock(mutex_);
  spent_saving_ += Clock::now() - began;
}

void Report::save_if_affordable() {
  {
    const std::lock_guard lock(mutex_);
    if (spent_saving_ > std::chrono::seconds(2) + (Clock::now() - start_) / 20) return;
  }
  save();
}

std::string Report::summary() const {
  std::map<Rule, int64_t> by_rule;
  std::map<Level, int64_t> by_level{
      {Level::kRefused, 0}, {Level::kDiffers, 0}, {Level::kSlow, 0}, {Level::kDoubtful, 0}};
  int64_t accepted = 0;
  MemorySample peak{};
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [finding, seen] : findings_) {
      if (finding.rule == Rule::kHostSync && !wait_recurs(finding)) continue;
      ++by_rule[finding.rule];
      ++(seen.exemption == Exemption::kNone ? by_level[rule_info(finding.rule).level] : accepted);
    }
    for (const auto& [device, samples] : memory_) {
      for (const MemorySample& sample : samples) peak.keep_peaks(sample);
    }
  }
  const auto figure = [](std::string_view name, int64_t lines, bool is_checked) {
    return std::string(name) + " " + (lines > 0 || is_checked ? std::to_string(lines) : "unchecked");
  };
  const bool is_card = settings_.chip->is_card();
  std::vector<std::string> rules, levels;
  for (const RuleInfo& info : all_rules()) {
    const int64_t lines = by_rule[info.rule];
    // Scripts read the first release's rules from this line, so those always stand in it.
    if (lines == 0 && info.rule > Rule::kRace) continue;
    const bool is_checked =
        info.rule == Rule::kRace ? settings_.sanitize : is_card || info.rule == Rule::kHostSync;
    rules.push_back(figure(info.name, lines, is_checked));
  }
  for (const auto& [level, lines] : by_level) levels.push_back(figure(level_name(level), lines, is_card));
  if (accepted > 0) levels.push_back(figure("accepted", accepted, true));
  int64_t calls = 0;
  std::set<std::string> substitutes;
  for (const auto& [key, count] : CallCounts::of_process().totals().calls) {
    if (key.kind != CallKind::kSubstitute) calls += count;
    if (const Substitute* substitute = substitute_of(key.operation)) substitutes.emplace(substitute->name);
  }
  const std::vector names(substitutes.begin(), substitutes.end());
  return "anypu: rank " + std::to_string(rank_of_process()) +
         ", lines with findings: " + first_few(rules, rules.size()) +
         "; by level: " + first_few(levels, levels.size()) + "; " + counted(calls, "call") +
         (names.empty() ? "" : "; substitutes: " + first_few(names, names.size())) + "; peak memory " +
         format_size(peak.reserved) + " of " + format_size(settings_.capacity()) +
         ". Report: " + first_few(settings_.reports, settings_.reports.size());
}

}  // namespace anypu::runtime
