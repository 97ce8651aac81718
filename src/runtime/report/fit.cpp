#include "runtime/report/fit.h"

#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <ranges>
#include <sstream>

#include "base/system.h"
#include "base/text.h"
#include "runtime/report/wording.h"
#include "runtime/settings/source_place.h"

namespace anypu::runtime {
namespace {

constexpr size_t kMostTerminalLines = 5;

std::string place_in(const Json& entry) { return place_of(entry["line"].text()).describe(); }

Fit::Row read_row(const Json& process, const Json& device) {
  const Json& shortage = device["out_of_memory"];
  Fit::Row row{.rank = process["rank"].number(),
               .device = device["device"].number(),
               .steps = process["dry_run"]["steps"].number(),
               .capacity = process["capacity"].number(),
               .allocated = device["allocated"].number(),
               .reserved = device["reserved"].number(),
               .reserved_at_peak = device["reserved_at_peak"].number(),
               .workspace = device["workspace"].number(),
               .collective_buffers = device["collective_buffers"].number(),
               .attention = device["attention"].number(),
               .counts_outside = process["dry_run"]["counts_outside"].is_true(),
               .is_finished = process["dry_run"]["finished"].is_true(),
               .shortages = shortage["count"].number(),
               .requested = shortage["requested"].number(),
               .lacking = shortage["lacking"].number(),
               .shortage_place = place_in(shortage)};
  for (const Json& holder : device["live"].items()) {
    row.live.push_back(
        {holder["kind"].text(), place_in(holder), holder["bytes"].number(), holder["tensors"].number()});
  }
  std::ranges::sort(row.live, [](const Fit::Holder& a, const Fit::Holder& b) {
    return std::tie(b.bytes, a.place, a.kind) < std::tie(a.bytes, b.place, b.kind);
  });
  return row;
}

std::string for_terminal(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 127; }, ' ');
  return text;
}

}  // namespace

Fit::Fit(std::span<const Json> processes, bool has_failed) {
  for (const Json& process : processes) {
    const Json& run = process["dry_run"];
    if (run.is_null()) continue;
    is_dry_run = true;
    chip = process["chip"].text();
    for (const Json& device : run["devices"].items()) {
      Row row = read_row(process, device);
      row.is_finished &= !has_failed;
      if (row.reserved > 0 || row.shortages > 0) rows.push_back(std::move(row));
    }
    for (const Json& read : run["unknown_reads"].items())
      unknown_reads[{place_in(read), read["operator"].text()}] += read["count"].number();
  }
  std::ranges::sort(rows, {}, [](const Row& row) { return std::tuple(row.rank, row.device, row.reserved); });
}

std::string Fit::Row::name() const {
  return "rank " + std::to_string(rank) + ", npu:" + std::to_string(device);
}

std::string Fit::Row::verdict() const {
  if (shortages > 0) return "lacks at least " + format_size(lacking);
  return is_finished ? "fits, with " + format_size(std::max<int64_t>(usable() - reserved, 0)) + " to spare"
                     : "did not finish";
}

std::vector<std::string> Fit::Row::details() const {
  std::vector<std::string> sentences, parts;
  if (shortages > 0) {
    sentences.push_back("Out of memory " + (shortages > 1 ? counted(shortages, "time") + ", last " : "") +
                        "at " + shortage_place + ", which asked for " + format_size(requested) +
                        ". Add --memory 1TiB to see all that the job needs.");
  }
  int64_t total = 0;
  for (const std::string_view kind : kMemoryKinds) {
    int64_t bytes = 0;
    for (const Holder& holder : live) bytes += holder.kind == kind ? holder.bytes : 0;
    if (bytes > 0) parts.push_back(std::string(kind) + " " + format_size(bytes));
    total += bytes;
  }
  if (total > 0) {
    sentences.push_back((shortages > 0 ? "Live then: " : "Live at the peak: ") +
                        first_few(parts, parts.size()) + ".");
    sentences.push_back("Fragmentation: " + format_size(reserved_at_peak - total) +
                        " more was reserved than allocated at that moment.");
  }
  parts.clear();
  for (const auto& [bytes, use] : {std::pair(collective_buffers, " for collectives"),
                                   {attention, " that attention keeps"},
                                   {workspace, " of workspace"}}) {
    if (bytes > 0) parts.push_back(format_size(bytes) + use);
  }
  if (!parts.empty()) {
    sentences.push_back(
        "Beside these figures a card needs " + first_few(parts, parts.size()) +
        (counts_outside ? ", which are not usable." : ", which are not taken from --memory."));
  }
  if (steps == 0) sentences.emplace_back("No optimizer step ended, so the optimizer's state may be missing.");
  return sentences;
}

std::string Fit::verdict() const {
  if (rows.empty()) return "Nothing was allocated on the npu device.";
  const std::string card =
      chip + (rows.front().counts_outside ? "" : " with " + format_size(rows.front().capacity));
  if (std::ranges::all_of(rows, &Row::fits)) return "This fits on " + card + ".";
  if (std::ranges::any_of(rows, &Row::shortages)) return "This runs out of memory on " + card + ".";
  return "The program did not finish, so it may need more than this.";
}

const Fit::Row& Fit::fullest() const {
  return *std::ranges::max_element(rows, {},
                                   [](const Row& row) { return std::pair(row.lacking, row.reserved); });
}

std::string Fit::table() const {
  if (!is_dry_run) return "";
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << "anypu: dry run. " << verdict() << '\n';
  if (rows.empty()) return out.str();
  const auto line = [&](const std::array<std::string, 6>& cells) {
    out << "  " << std::left << std::setw(18) << cells[0] << std::right << std::setw(5) << cells[1];
    for (const std::string& cell : std::span(cells).subspan(2, 3)) out << std::setw(13) << cell;
    out << "  " << cells[5] << '\n';
  };
  line({"Device", "Steps", "Allocated", "Reserved", "Usable", "Verdict"});
  for (const Row& row : rows) {
    line({row.name(), std::to_string(row.steps), format_size(row.allocated), format_size(row.reserved),
          format_size(row.usable()), row.verdict()});
  }
  out << "  On " << fullest().name() << ":\n";
  for (const std::string& sentence : fullest().details()) out << "    " << for_terminal(sentence) << '\n';
  for (const Holder& holder : fullest().live | std::views::take(kMostTerminalLines)) {
    out << "    " << std::setw(11) << format_size(holder.bytes) << "  " << std::left << std::setw(17)
        << holder.kind << std::right << for_terminal(holder.place) << '\n';
  }
  if (!unknown_reads.empty()) out << "  Made-up values were read at:\n";
  for (const auto& [key, count] : unknown_reads | std::views::take(kMostTerminalLines))
    out << "    " << for_terminal(key.first + " (" + key.second + ")") << '\n';
  if (unknown_reads.size() > kMostTerminalLines)
    out << "    and " << unknown_reads.size() - kMostTerminalLines << " more, which --report lists\n";
  out << "  " << kLeftOutOfFit << '\n';
  return out.str();
}

std::string fit_table_of_folder(const std::string& folder, bool has_failed) {
  std::vector<Json> processes;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (file.path().extension() != ".json") continue;
    if (auto process = Json::parse(read_system_file(file.path()))) processes.push_back(std::move(*process));
  }
  return Fit(processes, has_failed).table();
}

}  // namespace anypu::runtime
