#include <algorithm>
#include <ranges>
#include <sstream>

#include "base/text.h"
#include "runtime/report/documents.h"
#include "runtime/report/wording.h"

namespace anypu::runtime {
namespace {

// Hosts limit the size of a job's summary and of a comment.
constexpr int64_t kMostMarkdownRows = 30;

std::string on_one_line(std::string_view text) {
  std::string line(text);
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' '; }, ' ');
  return line;
}

bool is_alphanumeric(char c) { return (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z'); }

// For the middle of a line, where a '#' or a '-' starts nothing.
std::string as_markdown(std::string_view text) {
  const std::string line = on_one_line(text);
  std::string escaped;
  for (size_t i = 0; i < line.size(); ++i) {
    const bool starts_link = line.compare(i, 3, "://") == 0 || (line[i] == '.' && escaped.ends_with("www"));
    // An underscore within a word, as in view_as_real, is no emphasis.
    const bool is_in_word =
        line[i] == '_' && i > 0 && is_alphanumeric(line[i - 1]) && is_alphanumeric(line[i + 1]);
    const bool is_markup = std::string_view("\\`*_[]<>&|~$@").find(line[i]) != std::string_view::npos;
    if (starts_link || (is_markup && !is_in_word)) escaped += '\\';
    escaped += line[i];
  }
  return escaped;
}

// More backticks than the text has in a row, so that it cannot end its own span or block.
std::string fence_for(std::string_view text, size_t least) {
  std::string fence(least, '`');
  while (text.find(fence) != std::string_view::npos) fence += '`';
  return fence;
}

std::string code_span(std::string_view text) {
  const std::string fence = fence_for(text, 1);
  const char* const padding = fence.size() > 1 || text.empty() ? " " : "";
  return fence + padding + on_one_line(text) + padding + fence;
}

std::string code_cell(std::string_view text) {
  std::string cell;
  for (const char c : code_span(text)) cell.append(c == '|' ? "\\" : "").push_back(c);
  return cell;
}

std::string code_block(const std::string& text, const char* language) {
  const std::string fence = fence_for(text, 3);
  return fence + language + "\n" + text + "\n" + fence + "\n\n";
}

void write_rest(std::ostream& out, int64_t rows) {
  if (rows <= kMostMarkdownRows) return;
  out << "And " << with_commas(rows - kMostMarkdownRows)
      << " more, which the HTML and JSON reports list.\n\n";
}

void write_item(std::ostream& out, const Overview::Item& item, bool with_ranks) {
  const Finding& finding = item.finding;
  const bool is_race = finding.rule == Rule::kRace;
  out << "### " << code_span(finding.operation) << " at " << code_span(item.place.describe()) << "\n\n";
  if (!item.place.source.empty()) out << code_block(item.place.source, "python");
  if (is_race) out << code_block(finding.detail, "text");
  out << "- **Rule:** " << code_span(rule_name(finding.rule)) << ", " << item.occurrences(with_ranks) << '\n';
  if (!is_race) out << "- **On the card:** " << as_markdown(finding.detail) << '\n';
  out << "- **Fix:** " << as_markdown(finding.fix()) << '\n';
  if (!finding.chips.empty()) out << "- **Chips:** " << as_markdown(finding.chips) << '\n';
  if (!finding.evidence.empty()) out << "- **Evidence:** " << code_span(finding.evidence) << '\n';
  out << '\n';
}

void write_findings(std::ostream& out, const Overview& overview) {
  for (const LevelText& text : kLevelTexts) {
    const auto items = overview.open_items(text.level);
    if (!items.empty()) out << "## " << text.title << "\n\n";
    for (const Overview::Item* item : items | std::views::take(kMostMarkdownRows))
      write_item(out, *item, overview.has_many_ranks());
    write_rest(out, std::ssize(items));
  }
  const auto exempt = overview.exempt_items();
  if (exempt.empty()) return;
  out << "## Accepted\n\n| Rule | Operator | Line | Why |\n|---|---|---|---|\n";
  for (const Overview::Item* item : exempt | std::views::take(kMostMarkdownRows)) {
    out << "| " << code_cell(rule_name(item->finding.rule)) << " | " << code_cell(item->finding.operation)
        << " | " << code_cell(item->place.describe()) << " | " << exemption_text(item->exemption) << " |\n";
  }
  write_rest(out << '\n', std::ssize(exempt));
}

void write_calls(std::ostream& out, const Overview& overview) {
  if (overview.placed_calls.empty()) return;
  const bool has_tests = !overview.tests.empty();
  out << "## What ran\n\n| Vendor operator or collective | Line | Calls |" << (has_tests ? " Tests |" : "")
      << "\n|---|---|--:|" << (has_tests ? "---|" : "") << '\n';
  for (const auto& [key, calls] : overview.placed_calls | std::views::take(kMostMarkdownRows)) {
    out << "| " << code_cell(key.first) << " | " << code_cell(key.second) << " | " << with_commas(calls.count)
        << " |";
    std::vector<std::string> tests;
    tests.reserve(calls.tests.size());
    for (const std::string& test : calls.tests) tests.push_back(code_cell(test));
    out << (has_tests ? " " + first_few(tests, 2) + " |\n" : "\n");
  }
  write_rest(out << '\n', std::ssize(overview.placed_calls));
}

void write_substitutes(std::ostream& out, const Overview& overview) {
  constexpr size_t kMostFunctions = 8;
  if (overview.substitutes.empty()) return;
  out << "## Substitutes\n\n"
      << kSubstitutesMeaning << "\n\n| Substitute | Ran | Calls | Not tested |\n|---|---|--:|---|\n";
  for (const auto& [name, use] : overview.substitutes) {
    std::vector<std::string> functions;
    functions.reserve(use.functions.size());
    for (const std::string& function : use.functions) functions.push_back(code_cell(function));
    out << "| " << code_cell(name) << " | " << first_few(functions, kMostFunctions) << " | "
        << with_commas(use.count) << " | " << as_markdown(use.untested) << " |\n";
  }
  out << '\n';
}

void write_fit(std::ostream& out, const Fit& fit) {
  if (fit.rows.empty()) return;
  out << "## Will it fit?\n\n"
      << as_markdown(fit.verdict()) << ' ' << kLeftOutOfFit
      << "\n\n| Device | Allocated | Reserved | Usable | Verdict |\n|---|--:|--:|--:|---|\n";
  for (const Fit::Row& row : fit.rows) {
    out << "| " << row.name() << " | " << format_size(row.allocated) << " | " << format_size(row.reserved)
        << " | " << format_size(row.usable()) << " | " << row.verdict() << " |\n";
  }
  out << "\nOn " << fit.fullest().name() << ":\n\n";
  for (const std::string& sentence : fit.fullest().details()) out << "- " << as_markdown(sentence) << '\n';
  out << '\n';
}

}  // namespace

std::string markdown_report(const Overview& overview) {
  std::ostringstream out;
  out << "# anypu: " << as_markdown(overview.verdict())
      << "\n\n| Level | Findings | Meaning |\n|---|---|---|\n";
  for (const auto& [level, title, meaning] : kLevelTexts) {
    const bool lacks_races = level == Level::kDiffers && overview.is_checked() && !overview.sanitized;
    out << "| " << title << " | " << overview.figure(level) << (lacks_races ? ", races not checked" : "")
        << " | " << meaning << " |\n";
  }
  out << '\n' << overview.what_ran() << '\n';
  for (const std::string& caveat : overview.caveats()) out << as_markdown(caveat) << '\n';
  out << '\n';
  write_fit(out, overview.fit);
  write_findings(out, overview);
  write_substitutes(out, overview);
  write_calls(out, overview);
  if (!overview.memory.empty()) out << "## Memory\n\n";
  for (const auto& [rank_and_device, memory] : overview.memory)
    out << "- " << describe_memory(rank_and_device, memory) << '\n';
  return out.str();
}

}  // namespace anypu::runtime
