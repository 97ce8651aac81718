#include "runtime/sanitizer/freed_memory.h"

#include "runtime/streams/stream.h"

namespace anypu::runtime {

void FreedMemory::merge(std::vector<Leftover>& into, const Leftover& leftover) const {
  const LaunchStamp& launch = leftover.use.launch;
  if (ordering_.is_past(launch)) return;
  const auto same =
      std::ranges::find(into, launch.lane, [](const Leftover& kept) { return kept.use.launch.lane; });
  if (same == into.end()) {
    into.push_back(leftover);
  } else if (same->use.launch.time < launch.time) {
    *same = leftover;
  }
}

void FreedMemory::add(const Region& block, Pool pool, const std::vector<Leftover>& leftovers) {
  Range range{block.end(), pool.first->device(), {}};
  for (const Leftover& leftover : leftovers) {
    merge(leftover.kind == Race::Kind::kFreedInUse ? pools_[pool] : range.leftovers, leftover);
  }
  if (!range.leftovers.empty()) ranges_[block.begin()] = std::move(range);
}

std::vector<Leftover> FreedMemory::take(const Region& block, Pool pool) {
  std::vector<Leftover> inherited;
  if (const auto shared = pools_.find(pool); shared != pools_.end()) {
    for (const Leftover& leftover : shared->second) merge(inherited, leftover);
  }
  auto entry = ranges_.upper_bound(block.begin());
  if (entry != ranges_.begin() && std::prev(entry)->second.end > block.begin()) --entry;
  while (entry != ranges_.end() && entry->first < block.end()) {
    Range& range = entry->second;
    for (const Leftover& leftover : range.leftovers) merge(inherited, leftover);
    if (range.end > block.end()) ranges_.emplace(block.end(), range);
    range.end = block.begin();
    entry = entry->first < block.begin() ? std::next(entry) : ranges_.erase(entry);
  }
  return inherited;
}

void FreedMemory::forget(const LaunchStamp& launch) {
  for (auto& [pool, leftovers] : pools_) {
    std::erase_if(leftovers, [&](const Leftover& kept) {
      return kept.use.launch.lane == launch.lane && kept.use.launch.time == launch.time;
    });
  }
}

void FreedMemory::clear_device(int device) {
  std::erase_if(ranges_, [&](const auto& entry) { return entry.second.device == device; });
  std::erase_if(pools_, [&](const auto& entry) { return entry.first.first->device() == device; });
}

}  // namespace anypu::runtime
