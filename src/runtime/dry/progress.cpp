#include "runtime/dry/progress.h"

#include <cstdio>
#include <thread>
#include <unistd.h>

#include "base/text.h"
#include "runtime/dry/ledger.h"
#include "runtime/report/fit.h"
#include "runtime/report/report.h"
#include "runtime/report/report_file.h"
#include "runtime/report/wording.h"

namespace anypu::runtime {
namespace {

constexpr int kSecondsBetweenLines = 10;

std::atomic<bool> dry_run_has_ended{false};

Json dry_process_json(const Settings& settings) {
  Json process = describe_process(settings);
  process.add("dry_run", Ledger::of_process().to_json(!settings.memory));
  return process;
}

void print_progress(const Json& process, int seconds) {
  const Json& run = process["dry_run"];
  int64_t reserved = 0;
  for (const Json& device : run["devices"].items())
    reserved = std::max(reserved, device["reserved"].number());
  const std::string line = "anypu: dry run, rank " + std::to_string(process["rank"].number()) + ", after " +
                           std::to_string(seconds) + " s: " + counted(run["steps"].number(), "step") + ", " +
                           counted(run["launches"].number(), "call") + ", at most " + format_size(reserved);
  std::fprintf(stderr, "%s\n", line.c_str());
}

// One rank speaks for those of its launcher.
bool prints_progress() {
  if (const auto played = variable("_ANYPU_PLAYED")) return split(*played, ',').front() == variable("RANK");
  return variable("LOCAL_RANK").value_or("0") == "0";
}

}  // namespace

void publish_dry_run(const Settings& settings) {
  static const auto& folder = *new std::optional(variable("_ANYPU_FITS"));
  static auto& mutex = *new std::mutex();
  if (!folder) return;
  const std::lock_guard lock(mutex);
  replace_file(*folder + "/" + std::to_string(getpid()) + ".json", dry_process_json(settings).dump());
}

void follow_dry_run(const Settings& settings) {
  publish_dry_run(settings);
  std::thread([&settings, prints = prints_progress()] {
    for (int seconds = 1;; ++seconds) {
      std::this_thread::sleep_for(std::chrono::seconds(1));
      if (dry_run_has_ended) return;
      publish_dry_run(settings);
      if (prints && seconds % kSecondsBetweenLines == 0) print_progress(dry_process_json(settings), seconds);
    }
  }).detach();
}

void end_dry_run(const Settings& settings) {
  dry_run_has_ended = true;
  publish_dry_run(settings);
  if (!variable("_ANYPU_FITS"))
    std::fputs(Fit(std::vector{dry_process_json(settings)}).table().c_str(), stderr);
}

}  // namespace anypu::runtime
