#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "runtime/sanitizer/region.h"

namespace anypu::runtime {

// The bytes of a region that indices pick, such as some rows of a cache. Finding them waits for the indices,
// so the sanitizer asks only when the answer decides about a race. Thread-safe.
class Selection {
 public:
  struct Run {
    char* begin;
    char* end;
  };

  virtual ~Selection() = default;
  // Waits for a stream, so hold no mutex. A selection that was recorded in a graph stays unknown.
  void find();
  bool was_sought() const { return sought_; }
  // In address order. Null while unknown.
  const std::vector<Run>* runs() const { return known_ ? &runs_ : nullptr; }

 private:
  // Gives the runs in address order, or returns false.
  virtual bool compute(std::vector<Run>& runs) = 0;

  std::mutex mutex_;
  std::atomic<bool> sought_{false};
  std::atomic<bool> known_{false};
  std::vector<Run> runs_;
};

}  // namespace anypu::runtime
