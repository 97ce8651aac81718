#include "runtime/report/report_file.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <fcntl.h>
#include <filesystem>
#include <fstream>
#include <sys/file.h>
#include <thread>
#include <unistd.h>

#include "base/text.h"

namespace anypu::runtime {
namespace {

constexpr std::string_view kReportPage =
#include "runtime/report/report_page.html.inc"
    ;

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

// The length of the UTF-8 character that starts the text, or 0 if it is not one.
size_t utf8_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const size_t length = lead < 0xC2 || lead > 0xF4 ? 0 : 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  for (size_t i = 1; i < length; ++i) {
    if (i >= text.size() || (text[i] & 0xC0) != 0x80) return 0;
  }
  return length;
}

}  // namespace

std::string json_string(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const auto c = static_cast<unsigned char>(text[0]);
    const bool plain = c >= ' ' && c < 0x80 && std::strchr("\"\\<>&", c) == nullptr;
    const size_t length = plain ? 1 : utf8_length(text);
    std::array<char, 8> escaped{};
    std::snprintf(escaped.data(), escaped.size(), "\\u%04x", c);
    json += length > 0 ? text.substr(0, length) : escaped.data();
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return json + '"';
}

std::string run_name() {
  const auto is_set = [](const char* name) { return variable(name).has_value(); };
  const bool is_rank =
      std::ranges::any_of(std::array{"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"}, is_set);
  const auto given = variable("_ANYPU_RUN");
  // Without a launcher of ours, ranks share a parent.
  if (!given) return std::to_string(is_set("RANK") ? getppid() : getpid());
  if (!is_set("_ANYPU_SHELL")) return *given;
  // Each command of a shell is a run of its own, and the ranks of a job are one command.
  if (!is_rank) return *given + "-" + std::to_string(getpid());
  return *given + "-" + variable("PMIX_NAMESPACE").value_or("") + variable("SLURM_STEP_ID").value_or("");
}

void update_report_file(const std::string& path, std::string_view members) {
  const FolderLock lock(std::filesystem::absolute(path).parent_path());
  // Each process has one line, so that merging needs no parser.
  const std::string of_run = R"({"run":)" + json_string(run_name()) + ",";
  const std::string of_process = of_run + R"("pid":)" + std::to_string(getpid()) + ",";
  std::string processes = members.empty() ? "" : of_process + std::string(members) + "}";
  std::ifstream existing(path);
  for (std::string line; std::getline(existing, line);) {
    if (!line.starts_with(of_run) || line.starts_with(of_process)) continue;
    if (line.ends_with(',')) line.pop_back();
    processes.append(processes.empty() ? "" : ",\n").append(line);
  }
  const std::string json = R"({"format_version":)" + std::to_string(kReportFormatVersion) +
                           ",\"processes\":[\n" + processes + "\n]}\n";

  const std::string draft = path + ".part";
  std::ofstream file(draft);
  if (lower(path).ends_with(".html")) {
    constexpr std::string_view kPlace = "@REPORT@";
    const size_t place = kReportPage.find(kPlace);
    file << kReportPage.substr(0, place) << json << kReportPage.substr(place + kPlace.size());
  } else {
    file << json;
  }
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return;
  static std::atomic<bool> told{false};
  if (!told.exchange(true))
    std::fprintf(stderr, "anypu: cannot write %s: %s\n", path.c_str(), std::strerror(errno));
  std::remove(draft.c_str());
}

}  // namespace anypu::runtime
