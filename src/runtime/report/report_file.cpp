#include "runtime/report/report_file.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sys/file.h>
#include <thread>
#include <unistd.h>
#include <vector>

#include "base/json.h"
#include "base/text.h"
#include "runtime/report/documents.h"
#include "runtime/settings/report_paths.h"

namespace anypu::runtime {
namespace {

// Held on the folder, since the file itself is replaced. Gives up after a while: a stopped rank may hold it.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder)
      : descriptor_(open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
    for (int tries = 0; tries < 5000 && flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
         ++tries) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  ~FolderLock() {
    // Closing alone would leave it held by a child that was forked meanwhile.
    flock(descriptor_, LOCK_UN);
    close(descriptor_);
  }
  FolderLock(const FolderLock&) = delete;

 private:
  int descriptor_;
};

// Where the processes leave their parts for each other. Markdown and SARIF do not hold them, so without
// another report a hidden file does.
std::string shared_record(std::span<const std::string> paths) {
  for (const ReportFormat format : {ReportFormat::kJson, ReportFormat::kHtml}) {
    const auto found = std::ranges::find(paths, format, report_format);
    if (found != paths.end()) return *found;
  }
  const std::filesystem::path first = paths.front();
  return first.parent_path() / ("." + first.filename().string() + ".json");
}

// Each process has one line, so that merging needs no parser.
std::vector<std::string> merged_processes(const std::string& record, std::string_view process) {
  const std::string of_run = R"({"run":)" + Json(run_name()).dump() + ",";
  const std::string of_process = of_run + R"("pid":)" + std::to_string(getpid()) + ",";
  std::vector<std::string> lines;
  if (!process.empty()) lines.push_back(of_process + std::string(process.substr(1)));
  std::ifstream existing(record);
  for (std::string line; std::getline(existing, line);) {
    if (!line.starts_with(of_run) || line.starts_with(of_process)) continue;
    if (line.ends_with(',')) line.pop_back();
    lines.push_back(std::move(line));
  }
  return lines;
}

std::string json_report(const std::vector<std::string>& processes) {
  std::string json = R"({"format_version":)" + std::to_string(kReportFormatVersion) + ",\"processes\":[\n";
  for (const std::string& process : processes)
    json.append(&process == processes.data() ? "" : ",\n").append(process);
  return json + "\n]}\n";
}

Overview overview_of(const std::vector<std::string>& lines) {
  std::vector<Json> processes;
  for (const std::string& line : lines) {
    if (auto process = Json::parse(line)) processes.push_back(std::move(*process));
  }
  return Overview(processes);
}

}  // namespace

void replace_file(const std::string& path, std::string_view text) {
  const std::string draft = path + ".part";
  std::ofstream file(draft);
  file << text;
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return;
  static std::atomic<bool> told{false};
  if (!told.exchange(true))
    std::fprintf(stderr, "anypu: cannot write %s: %s\n", path.c_str(), std::strerror(errno));
  std::remove(draft.c_str());
}

std::string run_name(bool is_known_rank) {
  const auto is_set = [](const char* name) { return variable(name).has_value(); };
  const bool is_rank =
      is_known_rank ||
      std::ranges::any_of(std::array{"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}, is_set);
  const auto given = variable("_ANYPU_RUN");
  // Without a launcher of ours, ranks share a parent.
  if (is_known_rank && (!given || given == std::to_string(getpid()))) return std::to_string(getppid());
  if (!given) return std::to_string(is_set("RANK") ? getppid() : getpid());
  if (!is_set("_ANYPU_SHELL")) return *given;
  // Each command of a shell is a run of its own, and the ranks of a job are one command.
  if (!is_rank) return *given + "-" + std::to_string(getpid());
  return *given + "-" + variable("PMIX_NAMESPACE").value_or("") + variable("SLURM_STEP_ID").value_or("");
}

void update_report_files(std::span<const std::string> paths, std::string_view process) {
  if (paths.empty()) return;
  const std::string record = shared_record(paths);
  const FolderLock lock(std::filesystem::absolute(record).parent_path());
  const std::vector<std::string> processes = merged_processes(record, process);
  const std::string json = json_report(processes);
  if (std::ranges::find(paths, record) == paths.end()) replace_file(record, json);

  std::optional<Overview> overview;
  for (const std::string& path : paths) {
    const auto format = report_format(path);
    if (format != ReportFormat::kJson && !overview) overview = overview_of(processes);
    replace_file(path, format == ReportFormat::kJson       ? json
                       : format == ReportFormat::kHtml     ? html_report(*overview, json)
                       : format == ReportFormat::kMarkdown ? markdown_report(*overview)
                                                           : sarif_report(*overview));
  }
}

}  // namespace anypu::runtime
