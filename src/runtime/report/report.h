#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/settings/finding.h"
#include "runtime/settings/settings.h"

namespace anypu::runtime {

struct MemorySample {
  double seconds;
  // The most since the sample before.
  int64_t allocated;
  int64_t reserved;
};

// What one process has found, and its devices' memory over time. Thread-safe.
class Report {
 public:
  explicit Report(const Settings& settings) : settings_(settings) {}

  // A new kind of finding reaches the file at once, so that a process that is killed loses only counts.
  void add(const Finding& finding);
  void add_memory_sample(int device, int64_t allocated, int64_t reserved);
  // Replaces this process's part of the file.
  void save();
  // A line for the terminal.
  std::string summary() const;

 private:
  std::string to_json() const;

  const Settings& settings_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  mutable std::mutex mutex_;
  std::map<Finding, int64_t> counts_;
  std::map<int, std::vector<MemorySample>> memory_;
  // Doubles whenever a series is thinned out.
  double seconds_per_sample_ = 0.01;
};

}  // namespace anypu::runtime
