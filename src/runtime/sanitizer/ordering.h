#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "runtime/sanitizer/region.h"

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

// One launch, as a report describes it. Its texts are never freed.
struct Launch {
  const char* operation;
  const char* site;
  // Null for the host.
  const Stream* stream;
  size_t lane = 0;
  uint64_t time = 0;
  bool collective = false;
};

struct Use {
  Region region;
  bool writes;
};

struct PastUse : Use {
  Launch launch;
};

// The order that the program has asked for. All host threads count as one. Not thread-safe.
class Ordering {
 public:
  VectorClock& clock_of(const Stream& stream) { return clocks_[lane_of(stream)]; }
  VectorClock& host_clock() { return host_; }

  size_t lane_of(const Stream& stream) {
    const size_t lane = lanes_.emplace(&stream, lanes_.size()).first->second;
    clocks_.resize(lanes_.size());
    return lane;
  }

  // The host has waited for it, so it precedes everything that is launched from now on.
  bool is_past(const Launch& earlier) const { return host_[earlier.lane] >= earlier.time; }
  bool precedes(const Launch& earlier, const Launch& later) const {
    return is_past(earlier) || (later.stream != nullptr && clocks_[later.lane][earlier.lane] >= earlier.time);
  }

 private:
  std::unordered_map<const Stream*, size_t> lanes_;
  std::vector<VectorClock> clocks_;
  VectorClock host_;
};

}  // namespace anypu::runtime
