#include "runtime/report/overview.h"

#include <algorithm>
#include <tuple>

#include "base/text.h"
#include "chip/chip.h"
#include "runtime/report/wording.h"

namespace anypu::runtime {
namespace {

using ItemKey = std::tuple<Level, bool, std::string, int, Rule, std::string, std::string>;

// A race's text names other lines, and ends with the fix, which is shown by itself.
std::string readable_race(const std::string& detail) {
  constexpr std::string_view kAt = " at ";
  std::string text;
  for (const std::string_view line :
       split(std::string_view(detail).substr(0, detail.rfind("\n  Fix: ")), '\n')) {
    const size_t at = line.find(kAt);
    text += text.empty() ? "" : "\n";
    if (at == std::string_view::npos) {
      text += line;
    } else {
      text += line.substr(0, at + kAt.size());
      text += place_of(std::string(line.substr(at + kAt.size()))).describe();
    }
  }
  return text;
}

Overview::Item read_item(Rule rule, const Json& json) {
  Overview::Item item{.finding = {rule, json["operator"].text(), json["line"].text(), json["detail"].text(),
                                  json["chips"].text(), json["evidence"].text(), json["instead"].text()},
                      .place = parse_site(json["line"].text())};
  item.place.file = json["file"].text();
  item.place.source = json["source"].text();
  if (json["allowed"].is_true())
    item.exemption = json["in_baseline"].is_true() ? Exemption::kInBaseline : Exemption::kAllowed;
  if (rule == Rule::kRace) item.finding.detail = readable_race(item.finding.detail);
  if (item.finding.detail.empty()) item.finding.detail = rule_info(rule).finds;
  return item;
}

ItemKey key_of(const Overview::Item& item) {
  const Finding& finding = item.finding;
  // Each rank words the same race with its own device.
  return {rule_info(finding.rule).level,
          finding.rule == Rule::kHostSync,
          item.place.file,
          item.place.number,
          finding.rule,
          finding.operation,
          finding.rule == Rule::kRace ? "" : finding.detail};
}

void add_findings(Overview& overview, std::span<const Json> processes) {
  std::map<ItemKey, Overview::Item> merged;
  std::set<ItemKey> listed;
  for (const Json& process : processes) {
    for (const Json& json : process["findings"].items()) {
      const auto rule = find_rule(json["rule"].text());
      if (!rule) continue;
      const Overview::Item item = read_item(*rule, json);
      auto& [key, sum] = *merged.try_emplace(key_of(item), item).first;
      sum.count += json["count"].number();
      sum.ranks.insert(process["rank"].number());
      if (item.exemption == Exemption::kNone) sum.exemption = Exemption::kNone;
      if (*rule != Rule::kHostSync || json["recurs"].is_true()) listed.insert(key);
    }
  }
  for (const ItemKey& key : listed) overview.items.push_back(std::move(merged.at(key)));
  overview.occasional_waits = std::ssize(merged) - std::ssize(listed);
}

void add_calls(Overview& overview, const Json& process) {
  for (const Json& json : process["calls"].items()) {
    const std::string& operation = json["operator"].text();
    const int64_t count = json["count"].number();
    overview.total_calls += count;
    if (call_kind_named(json["kind"].text()) == CallKind::kPyTorch) {
      overview.pytorch_calls[operation] += count;
      continue;
    }
    Overview::Calls& calls = overview.placed_calls[{operation, place_of(json["line"].text()).describe()}];
    calls.count += count;
    if (!json["test"].text().empty()) calls.tests.insert(json["test"].text());
  }
  for (const Json& json : process["tests"].items()) overview.tests.insert(json["test"].text());
  for (const Json& json : process["substitutes"].items()) {
    Overview::SubstituteUse& use = overview.substitutes[json["substitute"].text()];
    use.count += json["count"].number();
    use.functions.emplace(without_namespace(json["operator"].text()));
    use.untested = json["untested"].text();
  }
}

void add_memory(Overview& overview, const Json& process) {
  for (const Json& series : process["memory"].items()) {
    Overview::Memory memory{.capacity = process["capacity"].number()};
    for (const Json& sample : series["samples"].items()) {
      memory.samples.push_back(
          {static_cast<double>(sample.at(0).number()) / 1000, sample.at(1).number(), sample.at(2).number()});
      memory.peak.keep_peaks(memory.samples.back());
    }
    if (memory.peak.reserved <= 0) continue;
    Overview::Memory& kept = overview.memory[{process["rank"].number(), series["device"].number()}];
    if (memory.peak.reserved > kept.peak.reserved) kept = std::move(memory);
  }
}

}  // namespace

Overview::Overview(std::span<const Json> processes) : fit(processes) {
  std::set<std::string> chips;
  for (const Json& process : processes) {
    chips.insert(process["chip"].text());
    const chip::Chip* known = chip::find_chip(process["chip"].text());
    is_card |= known == nullptr || known->is_card();
    sanitized &= process["sanitized"].is_true();
    ranks.insert(process["rank"].number());
    add_calls(*this, process);
    add_memory(*this, process);
  }
  chip = first_few(std::vector(chips.begin(), chips.end()), chips.size());
  add_findings(*this, processes);
}

std::string Overview::Item::occurrences(bool with_ranks) const {
  constexpr size_t kMostRanks = 8;
  std::string text = count == 1 ? "once" : counted(count, "time");
  if (!with_ranks) return text;
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const int64_t rank : ranks) names.push_back(std::to_string(rank));
  return text + (ranks.size() == 1 ? " on rank " : " on ranks ") + first_few(names, kMostRanks);
}

std::vector<const Overview::Item*> Overview::open_items(Level level) const {
  std::vector<const Item*> open;
  for (const Item& item : items) {
    if (item.exemption == Exemption::kNone && rule_info(item.finding.rule).level == level)
      open.push_back(&item);
  }
  return open;
}

std::vector<const Overview::Item*> Overview::exempt_items() const {
  std::vector<const Item*> exempt;
  for (const Item& item : items) {
    if (item.exemption != Exemption::kNone) exempt.push_back(&item);
  }
  return exempt;
}

std::string Overview::figure(Level level) const {
  const auto open = std::ssize(open_items(level));
  return open > 0 || is_checked() ? with_commas(open) : "not checked";
}

Overview::Outcome Overview::outcome() const {
  const auto is_race = [](const Item* item) { return item->finding.rule == Rule::kRace; };
  if (std::ranges::any_of(fit.rows, &Fit::Row::shortages)) return Outcome::kFailure;
  if (!open_items(Level::kRefused).empty() || std::ranges::any_of(open_items(Level::kDiffers), is_race))
    return Outcome::kFailure;
  return is_checked() && exempt_items().size() == items.size() ? Outcome::kClean : Outcome::kWarning;
}

std::string Overview::verdict() const {
  const auto has = [&](Level level) { return !open_items(level).empty(); };
  if (std::ranges::any_of(fit.rows, &Fit::Row::shortages)) return fit.verdict();
  if (has(Level::kRefused)) return "This would fail on " + chip + ".";
  if (has(Level::kDiffers)) return "This may give other results on " + chip + ".";
  if (total_calls == 0) return "Nothing ran on the npu device, so nothing was checked.";
  if (!is_card) return "This ran, but no card's rules were checked.";
  if (has(Level::kDoubtful)) return "This may fail on " + chip + ".";
  if (has(Level::kSlow)) return "Parts of this would be slow on " + chip + ".";
  if (!items.empty()) return "Nothing was found for " + chip + " but what is accepted.";
  return "Nothing was found for " + chip + ".";
}

std::vector<std::string> Overview::caveats() const {
  std::vector<std::string> sentences;
  if (ranks.empty()) return {"No process of the run started the npu device."};
  if (!is_card) sentences.push_back("The chip " + chip + " has no card's rules. Choose a card with --chip.");
  if (fit.is_dry_run) sentences.emplace_back("This was a dry run, so no result was computed or checked.");
  if (!sanitized) sentences.emplace_back("Stream races were not checked. Add --sanitize.");
  if (occasional_waits > 0) {
    sentences.push_back("Not listed: " + counted(occasional_waits, "line") +
                        " where the host waits, but not in each step.");
  }
  return sentences;
}

std::string Overview::what_ran() const {
  if (total_calls == 0) return "Nothing ran on the npu device.";
  return counted(total_calls, "call") + " ran on the npu device" +
         (tests.empty() ? "" : ", in " + counted(std::ssize(tests), "test")) +
         (has_many_ranks() ? ", on " + counted(std::ssize(ranks), "rank") : "") +
         (placed_calls.empty() ? ". None was a vendor operator or a collective." : ".");
}

std::string_view exemption_text(Exemption exemption) {
  return exemption == Exemption::kInBaseline ? "in the baseline" : "allowed";
}

std::string describe_memory(std::pair<int64_t, int64_t> rank_and_device, const Overview::Memory& memory) {
  return "Rank " + std::to_string(rank_and_device.first) + ", npu:" + std::to_string(rank_and_device.second) +
         ": at most " + format_size(memory.peak.allocated) + " allocated and " +
         format_size(memory.peak.reserved) + " reserved, of " + format_size(memory.capacity) + ".";
}

}  // namespace anypu::runtime
