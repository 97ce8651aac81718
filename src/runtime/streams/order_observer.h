#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace anypu::runtime {

class Stream;

// For each stream, how many of its launches are known to have finished.
class VectorClock {
 public:
  uint64_t operator[](size_t lane) const { return lane < times_.size() ? times_[lane] : 0; }
  uint64_t tick(size_t lane) {
    times_.resize(std::max(times_.size(), lane + 1));
    return ++times_[lane];
  }
  void join(const VectorClock& other) {
    times_.resize(std::max(times_.size(), other.times_.size()));
    for (size_t lane = 0; lane < other.times_.size(); ++lane)
      times_[lane] = std::max(times_[lane], other[lane]);
  }

 private:
  std::vector<uint64_t> times_;
};

// Is told of the order that the program asks for with events. Thread-safe.
class OrderObserver {
 public:
  virtual ~OrderObserver() = default;
  // What a stream's work so far includes, and the two ways to come after that.
  virtual VectorClock mark(const Stream& stream) = 0;
  virtual void stream_waits(const Stream& stream, const VectorClock& mark) = 0;
  virtual void host_waited(const VectorClock& mark) = 0;
};

}  // namespace anypu::runtime
