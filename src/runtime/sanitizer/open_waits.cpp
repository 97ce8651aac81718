#include "runtime/sanitizer/open_waits.h"

#include <algorithm>
#include <utility>

namespace anypu::runtime {

LaunchStamp OpenWaits::open(const Stream& stream) {
  const size_t lane = ordering_.lane_of(stream);
  return open_.emplace_back(LaunchStamp{"", "", &stream, lane, ordering_.clock_of(stream).tick(lane)});
}

std::optional<Race> OpenWaits::close(const LaunchStamp& wait, const VectorClock& mark) {
  std::erase_if(open_,
                [&](const LaunchStamp& one) { return one.lane == wait.lane && one.time == wait.time; });
  ordering_.add_to_followers(wait, mark);
  std::erase_if(closed_, [&](const auto& old) { return ordering_.is_past(old.first); });
  closed_.emplace_back(wait, mark);
  std::erase_if(suspects_, [&](const Suspect& suspect) {
    return mark[suspect.earlier.lane] >= suspect.earlier.time ||
           mark[suspect.later.lane] >= suspect.later.time;
  });
  if (!open_.empty() || suspects_.empty()) return std::nullopt;
  return std::exchange(suspects_, {}).front().race;
}

void OpenWaits::drop_finished() {
  std::erase_if(open_, [&](const LaunchStamp& wait) { return ordering_.is_past(wait); });
  if (open_.empty()) suspects_.clear();
}

bool OpenWaits::hold_up(const LaunchStamp& next) const {
  return std::ranges::any_of(open_, [&](const LaunchStamp& wait) { return ordering_.precedes(wait, next); });
}

bool OpenWaits::may_order(const LaunchStamp& earlier, const LaunchStamp& next) const {
  return hold_up(next) || std::ranges::any_of(open_, [&](const LaunchStamp& wait) {
           return wait.lane == earlier.lane && wait.time < earlier.time;
         });
}

void OpenWaits::postpone(const Race& race, const LaunchStamp& earlier, LaunchStamp next) {
  // What the host does now comes before the record that it will issue.
  if (next.stream == nullptr) return;
  next.time = ordering_.clock_of(*next.stream)[next.lane] + 1;
  suspects_.push_back({race, earlier, next});
}

VectorClock OpenWaits::completed(VectorClock mark) const {
  for (const auto& [wait, awaited] : closed_) {
    if (mark[wait.lane] >= wait.time) mark.join(awaited);
  }
  return mark;
}

}  // namespace anypu::runtime
