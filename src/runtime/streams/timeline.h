#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <vector>

namespace anypu::runtime {

// When each task really ran, for a profiler. Thread-safe.
class Timeline {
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

  void add(const Span& span);
  std::vector<Span> take();

 private:
  std::mutex mutex_;
  std::vector<Span> spans_;
};

}  // namespace anypu::runtime
