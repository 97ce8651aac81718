#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/streams/task.h"

namespace anypu::runtime {

// When each task really ran, for a profiler. Thread-safe.
class Timeline : public std::enable_shared_from_this<Timeline> {
 public:
  struct Span {
    const char* name;
    int device;
    int stream;
    // The profiler's number for the operator that launched it.
    uint64_t correlation;
    bool collective = false;
    std::chrono::system_clock::time_point start;
    std::chrono::system_clock::time_point end;
  };

  // A task that runs the given one and adds its span.
  std::unique_ptr<Task> timed(std::unique_ptr<Task> task, Span span);
  void add(const Span& span);
  std::vector<Span> take();

 private:
  std::mutex mutex_;
  std::vector<Span> spans_;
};

}  // namespace anypu::runtime
