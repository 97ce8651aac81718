#include "runtime/sanitizer/selection.h"

#include <algorithm>

#include "runtime/sanitizer/ordering.h"

namespace anypu::runtime {

void Selection::find() {
  std::vector<Run> runs;
  const bool found = compute(runs);
  const std::lock_guard lock(mutex_);
  if (sought_) return;
  runs_ = std::move(runs);
  known_ = found;
  sought_ = true;
}

std::optional<bool> Use::meets(const Use& other) const {
  if (!region.overlaps(other.region)) return false;
  if (!selection) return other.selection ? other.meets(*this) : true;
  if (!other.selection && other.region.covers(region)) return true;
  const auto* mine = selection->runs();
  const auto* theirs = other.selection ? other.selection->runs() : nullptr;
  if (mine == nullptr || (other.selection && theirs == nullptr)) return std::nullopt;
  return std::ranges::any_of(*mine, [&](const Selection::Run& run) {
    if (theirs == nullptr) return other.region.overlaps(Region(run.begin, run.end - run.begin));
    const auto next = std::ranges::upper_bound(*theirs, run.begin, {}, &Selection::Run::end);
    return next != theirs->end() && next->begin < run.end;
  });
}

}  // namespace anypu::runtime
