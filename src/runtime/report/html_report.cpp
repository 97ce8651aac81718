#include <algorithm>
#include <sstream>

#include "base/text.h"
#include "runtime/report/documents.h"
#include "runtime/report/wording.h"

namespace anypu::runtime {
namespace {

constexpr std::string_view kPageHead =
#include "runtime/report/page_head.html.inc"
    ;

std::string as_html(std::string_view text) {
  std::string html;
  for (const char c : text) {
    const bool is_control = static_cast<unsigned char>(c) < ' ' && c != '\n';
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    html += is_markup ? "&#" + std::to_string(c) + ";" : std::string(1, is_control ? ' ' : c);
  }
  return html;
}

// The text is escaped, and the class must be one of the page's own.
std::string element(std::string_view tag, std::string_view text, std::string_view style = "") {
  std::string html = "<" + std::string(tag);
  if (!style.empty()) html.append(" class=\"").append(style).append("\"");
  return html.append(">").append(as_html(text)).append("</").append(tag).append(">");
}

void show_verdict(std::ostream& page, const Overview& overview) {
  constexpr std::array kOutcomeStyles{"clean", "warning", "failure"};
  page << element("h1", overview.verdict(), kOutcomeStyles.at(static_cast<size_t>(overview.outcome())))
       << "\n<div class=\"levels\">\n";
  for (const auto& [level, title, meaning] : kLevelTexts) {
    const bool has_items = !overview.open_items(level).empty();
    const bool lacks_races = level == Level::kDiffers && overview.is_checked() && !overview.sanitized;
    page << "<div class=\"" << (has_items ? level_name(level) : "") << "\">" << title
         << element("b", overview.figure(level))
         << element("span", std::string(meaning) + (lacks_races ? " Races not checked." : ""), "note")
         << "</div>\n";
  }
  page << "</div>\n" << element("p", overview.what_ran()) << '\n';
  for (const std::string& caveat : overview.caveats()) page << element("p", caveat, "note") << '\n';
}

void show_item(std::ostream& page, const Overview::Item& item, bool with_ranks) {
  const Finding& finding = item.finding;
  const bool is_exempt = item.exemption != Exemption::kNone;
  std::string facts = std::string(rule_name(finding.rule)) + ", " + item.occurrences(with_ranks);
  if (is_exempt) facts.append(", ").append(exemption_text(item.exemption));
  page << "<article class=\"" << (is_exempt ? "" : level_name(rule_info(finding.rule).level)) << "\">\n<h3>"
       << element("code", finding.operation) << " at " << element("code", item.place.describe()) << ' '
       << element("span", facts, "note") << "</h3>\n";
  if (!item.place.source.empty()) page << element("pre", item.place.source, "source") << '\n';
  page << element(finding.rule == Rule::kRace ? "pre" : "p", finding.detail) << '\n';
  page << "<p><b>Fix:</b> " << as_html(finding.fix()) << "</p>\n";
  std::string grounds = finding.chips.empty() ? "" : "Chips: " + finding.chips + ". ";
  if (!finding.evidence.empty()) grounds += "Evidence: " + finding.evidence;
  if (!grounds.empty()) page << element("p", grounds, "note") << '\n';
  page << "</article>\n";
}

void show_items(std::ostream& page, const Overview& overview, std::string_view title,
                const std::vector<const Overview::Item*>& items) {
  if (!items.empty()) page << element("h2", title) << '\n';
  for (const Overview::Item* item : items) show_item(page, *item, overview.has_many_ranks());
}

void show_tests(std::ostream& page, const std::set<std::string>& tests) {
  page << "<td>";
  if (!tests.empty()) {
    page << "<details>" << element("summary", counted(std::ssize(tests), "test"));
    for (const std::string& test : tests) page << element("code", test) << "<br>";
    page << "</details>";
  }
  page << "</td>";
}

void show_calls(std::ostream& page, const Overview& overview) {
  if (overview.total_calls == 0) return;
  page << element("h2", "What ran") << '\n';
  if (!overview.placed_calls.empty()) {
    page << "<table>\n<tr><th>Vendor operator or collective</th><th>Line</th><th class=\"number\">Calls</th>"
         << (overview.tests.empty() ? "" : "<th>Tests</th>") << "</tr>\n";
    for (const auto& [key, calls] : overview.placed_calls) {
      page << "<tr><td>" << element("code", key.first) << "</td><td>" << element("code", key.second)
           << "</td>" << element("td", with_commas(calls.count), "number");
      if (!overview.tests.empty()) show_tests(page, calls.tests);
      page << "</tr>\n";
    }
    page << "</table>\n";
  }
  if (overview.pytorch_calls.empty()) return;
  page << "<details>" << element("summary", counted(std::ssize(overview.pytorch_calls), "PyTorch operator"))
       << "<table>\n<tr><th>Operator</th><th class=\"number\">Calls</th></tr>\n";
  for (const auto& [operation, count] : overview.pytorch_calls) {
    page << "<tr><td>" << element("code", operation) << "</td>" << element("td", with_commas(count), "number")
         << "</tr>\n";
  }
  page << "</table></details>\n";
}

void show_substitutes(std::ostream& page, const Overview& overview) {
  if (overview.substitutes.empty()) return;
  page << element("h2", "Substitutes") << element("p", kSubstitutesMeaning, "note")
       << "\n<table>\n<tr><th>Substitute</th><th>Ran</th><th class=\"number\">Calls</th>"
       << "<th>Not tested</th></tr>\n";
  for (const auto& [name, use] : overview.substitutes) {
    page << "<tr><td>" << element("code", name) << "</td><td>";
    for (const std::string& function : use.functions) page << element("code", function) << "<br>";
    page << "</td>" << element("td", with_commas(use.count), "number") << element("td", use.untested)
         << "</tr>\n";
  }
  page << "</table>\n";
}

void show_chart(std::ostream& page, const Overview::Memory& memory) {
  constexpr int kLeft = 90, kRight = 980, kTop = 15, kBottom = 150;
  // A job far below the capacity would be a flat line, so then the axis follows the job.
  const bool shows_capacity = memory.peak.reserved > memory.capacity / 8;
  const int64_t top =
      std::max(shows_capacity ? memory.capacity : memory.peak.reserved / 4 * 5, memory.peak.reserved);
  const double end = std::max(memory.samples.back().seconds, 0.001);
  const auto x = [&](double seconds) { return kLeft + static_cast<int>((kRight - kLeft) * seconds / end); };
  const auto y = [&](int64_t bytes) {
    return kBottom -
           static_cast<int>((kBottom - kTop) * static_cast<double>(bytes) / static_cast<double>(top));
  };
  const auto label = [&](int at_x, int at_y, const char* anchor, const std::string& text) {
    page << "<text x=\"" << at_x << "\" y=\"" << at_y << "\" text-anchor=\"" << anchor << "\">" << text
         << "</text>\n";
  };
  page << R"(<svg viewBox="0 0 1000 175" role="img" aria-label="Memory over time">)" << '\n';
  for (const auto& [bytes, fill] :
       {std::pair(&MemorySample::reserved, "--line"), std::pair(&MemorySample::allocated, "--used")}) {
    page << "<path fill=\"var(" << fill << ")\" d=\"M" << kLeft << ' ' << kBottom;
    for (const MemorySample& sample : memory.samples)
      page << 'V' << y(sample.*bytes) << 'H' << x(sample.seconds);
    page << 'V' << kBottom << "Z\"/>\n";
  }
  page << R"(<path stroke="#888" stroke-dasharray="5 4" d="M)" << kLeft << ' ' << kTop << 'H' << kRight
       << "\"/>\n";
  label(kRight, kTop - 4, "end", shows_capacity ? "capacity" : "the capacity is far above this line");
  label(kLeft - 6, kTop + 4, "end", format_size(top));
  label(kLeft, kBottom + 18, "start", "0 ms");
  label(kRight, kBottom + 18, "end", with_commas(static_cast<int64_t>(end * 1000)) + " ms");
  page << "</svg>\n";
}

void show_holders(std::ostream& page, const Fit::Row& row, bool is_open) {
  page << (is_open ? "<details open>" : "<details>") << element("summary", row.name());
  for (const std::string& sentence : row.details()) page << element("p", sentence) << '\n';
  page << "<table>\n<tr><th class=\"number\">Memory</th><th "
          "class=\"number\">Tensors</th><th>Kind</th><th>Line</th></tr>\n";
  for (const Fit::Holder& holder : row.live) {
    page << "<tr>" << element("td", format_size(holder.bytes), "number")
         << element("td", with_commas(holder.tensors), "number") << element("td", holder.kind) << "<td>"
         << element("code", holder.place) << "</td></tr>\n";
  }
  page << "</table></details>\n";
}

void show_fit(std::ostream& page, const Fit& fit) {
  if (!fit.is_dry_run) return;
  page << element("h2", "Will it fit?") << element("p", fit.verdict()) << element("p", kLeftOutOfFit, "note")
       << "\n<table>\n<tr><th>Device</th>";
  for (const char* title : {"Steps", "Allocated", "Reserved", "Usable"})
    page << element("th", title, "number");
  page << "<th>Verdict</th></tr>\n";
  for (const Fit::Row& row : fit.rows) {
    page << "<tr>" << element("td", row.name()) << element("td", with_commas(row.steps), "number");
    for (const int64_t bytes : {row.allocated, row.reserved, row.usable()})
      page << element("td", format_size(bytes), "number");
    page << element("td", row.verdict()) << "</tr>\n";
  }
  page << "</table>\n";
  for (const Fit::Row& row : fit.rows) show_holders(page, row, &row == &fit.fullest());
  if (fit.unknown_reads.empty()) return;
  page << element("h2", "Made-up values that the program read")
       << "<table>\n<tr><th>Line</th><th>Operator</th><th class=\"number\">Times</th></tr>\n";
  for (const auto& [key, count] : fit.unknown_reads) {
    page << "<tr><td>" << element("code", key.first) << "</td><td>" << element("code", key.second) << "</td>"
         << element("td", with_commas(count), "number") << "</tr>\n";
  }
  page << "</table>\n";
}

void show_memory(std::ostream& page, const Overview& overview) {
  if (overview.memory.empty()) return;
  page << element("h2", "Memory")
       << element("p", "Blue is allocated to tensors. Grey is reserved by the allocator.", "note") << '\n';
  for (const auto& [rank_and_device, memory] : overview.memory) {
    page << element("p", describe_memory(rank_and_device, memory)) << '\n';
    show_chart(page, memory);
  }
}

}  // namespace

std::string html_report(const Overview& overview, std::string_view json) {
  std::ostringstream page;
  // The program's locale may group digits.
  page.imbue(std::locale::classic());
  page << kPageHead;
  show_verdict(page, overview);
  show_fit(page, overview.fit);
  for (const LevelText& text : kLevelTexts)
    show_items(page, overview, text.title, overview.open_items(text.level));
  show_items(page, overview, "Accepted", overview.exempt_items());
  show_substitutes(page, overview);
  show_calls(page, overview);
  show_memory(page, overview);
  page << "<script id=\"data\" type=\"application/json\">\n" << json << "</script>\n</html>\n";
  return page.str();
}

}  // namespace anypu::runtime
