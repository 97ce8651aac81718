#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/sanitizer/region.h"
#include "runtime/sanitizer/selection.h"
#include "runtime/streams/order_observer.h"

namespace anypu::runtime {

// One launch, as a report describes it. Its texts are never freed.
struct LaunchStamp {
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
  // Null if all of the region is used.
  std::shared_ptr<Selection> selection;

  // Whether they share a byte. Empty while that depends on a selection that is not known.
  std::optional<bool> meets(const Use& other) const;
};

struct PastUse : Use {
  LaunchStamp launch;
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
  bool is_past(const LaunchStamp& earlier) const { return host_[earlier.lane] >= earlier.time; }
  bool precedes(const LaunchStamp& earlier, const LaunchStamp& later) const {
    return is_past(earlier) || (later.stream != nullptr && clocks_[later.lane][earlier.lane] >= earlier.time);
  }

  // Whatever comes after the launch comes after the mark too.
  void add_to_followers(const LaunchStamp& launch, const VectorClock& mark) {
    for (VectorClock& clock : clocks_) {
      if (clock[launch.lane] >= launch.time) clock.join(mark);
    }
  }

 private:
  std::unordered_map<const Stream*, size_t> lanes_;
  std::vector<VectorClock> clocks_;
  VectorClock host_;
};

}  // namespace anypu::runtime
