#pragma once

#include <optional>
#include <vector>

#include "runtime/sanitizer/race.h"

namespace anypu::runtime {

// Waits for an external event whose record has not been issued. What they order is not known yet, so a race
// with work behind one is judged when the record comes. Not thread-safe.
class OpenWaits {
 public:
  explicit OpenWaits(Ordering& ordering) : ordering_(ordering) {}

  LaunchStamp open(const Stream& stream);
  // `mark` is what the record comes after. The last wait to close returns the first race that none ordered.
  std::optional<Race> close(const LaunchStamp& wait, const VectorClock& mark);

  // Those that the host has waited for have given up.
  void drop_finished();

  // Whether the next launch on its stream comes after an open wait.
  bool hold_up(const LaunchStamp& next) const;
  bool may_order(const LaunchStamp& earlier, const LaunchStamp& next) const;
  void postpone(const Race& race, const LaunchStamp& earlier, LaunchStamp next);
  // A mark that was taken behind an open wait gains what the record came after.
  VectorClock completed(VectorClock mark) const;

 private:
  struct Suspect {
    Race race;
    LaunchStamp earlier;
    LaunchStamp later;
  };

  Ordering& ordering_;
  std::vector<LaunchStamp> open_;
  std::vector<std::pair<LaunchStamp, VectorClock>> closed_;
  std::vector<Suspect> suspects_;
};

}  // namespace anypu::runtime
