#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/json.h"
#include "runtime/settings/finding.h"
#include "runtime/settings/settings.h"

namespace anypu::runtime {

struct MemorySample {
  double seconds;
  // The most since the sample before.
  int64_t allocated;
  int64_t reserved;

  void keep_peaks(const MemorySample& other);
};

// The members that a process of the JSON report begins with.
Json describe_process(const Settings& settings);

// What one process has found and run, and its devices' memory over time. Thread-safe.
class Report {
 public:
  explicit Report(const Settings& settings, Json (*dry_run)() = nullptr)
      : settings_(settings), dry_run_(dry_run) {}

  // A new kind of finding reaches the files at once, so that a process that is killed loses only counts.
  void add(const Finding& finding, Exemption exemption);
  void add_memory_sample(int device, int64_t allocated, int64_t reserved);
  // Replaces this process's part of the files.
  void save();
  // The same, unless saving has taken more than its share of the time, as a large suite's report may.
  void save_if_affordable();
  // A line for the terminal.
  std::string summary() const;

 private:
  using Clock = std::chrono::steady_clock;
  struct Occurrences {
    int64_t count = 0;
    Exemption exemption = Exemption::kNone;
  };

  Json to_json() const;

  const Settings& settings_;
  Json (*const dry_run_)();
  const Clock::time_point start_ = Clock::now();
  // Taken before the other. It keeps an older state from replacing a newer one.
  std::mutex saving_mutex_;
  mutable std::mutex mutex_;
  Clock::duration spent_saving_{};
  std::map<Finding, Occurrences> findings_;
  std::map<int, std::vector<MemorySample>> memory_;
  // Doubles whenever a series is thinned out.
  double seconds_per_sample_ = 0.01;
};

}  // namespace anypu::runtime
