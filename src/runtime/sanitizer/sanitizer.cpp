#include "runtime/sanitizer/sanitizer.h"

#include <utility>

#include "runtime/streams/stream.h"

namespace anypu::runtime {

bool Sanitizer::locked(const std::function<void()>& body) {
  try {
    const std::lock_guard lock(mutex_);
    body();
  } catch (const Race& race) {
    report(race);
    return false;
  }
  return true;
}

void Sanitizer::report(const Race& race) const {
  if (!listener_(race)) throw race;
}

VectorClock Sanitizer::mark(const Stream& stream) {
  const std::lock_guard lock(mutex_);
  return ordering_.clock_of(stream);
}

void Sanitizer::stream_waits(const Stream& stream, const VectorClock& mark) {
  const std::lock_guard lock(mutex_);
  ordering_.clock_of(stream).join(open_waits_.completed(mark));
}

void Sanitizer::host_waited(const VectorClock& mark) {
  locked([&] {
    ordering_.host_clock().join(open_waits_.completed(mark));
    open_waits_.drop_finished();
    if (const auto race = transfers_.settle()) throw Race(*race);
  });
}

LaunchStamp Sanitizer::open_wait(const Stream& stream) {
  const std::lock_guard lock(mutex_);
  return open_waits_.open(stream);
}

void Sanitizer::close_wait(const LaunchStamp& wait, const VectorClock& mark) {
  locked([&] {
    if (const auto race = open_waits_.close(wait, mark)) throw Race(*race);
  });
}

bool Sanitizer::is_held_up(const Stream& stream) {
  const std::lock_guard lock(mutex_);
  return open_waits_.hold_up({"", "", &stream, ordering_.lane_of(stream)});
}

void Sanitizer::allocated(const Region& block, Pool pool, const char* site, bool blank) {
  const std::lock_guard lock(mutex_);
  Allocation allocation{block, pool, site, blank};
  if (!allocation.pinned()) allocation.inherited = freed_.take(block, pool);
  allocations_.insert_or_assign(block.begin(), std::move(allocation));
}

void Sanitizer::freed(const void* block, std::span<const Stream* const> recorded_streams) {
  const std::lock_guard lock(mutex_);
  auto node = allocations_.extract(block);
  if (!node) return;
  Allocation& allocation = node.mapped();
  // The pinned allocator waits for transfers by itself.
  if (allocation.pinned()) return transfers_.forget(allocation.block);

  const Stream& home = *allocation.pool.first;
  const LaunchStamp next_at_home{"", "", &home, ordering_.lane_of(home)};
  std::vector<Leftover> leftovers = std::move(allocation.inherited);
  for (PastUse& use : allocation.uses) {
    // The block is held until those streams have done their work so far, and so whatever they waited for.
    const auto is_held_for = [&](const Stream* recorded) {
      return ordering_.precedes(use.launch, {"", "", recorded, ordering_.lane_of(*recorded)});
    };
    if (std::ranges::any_of(recorded_streams, is_held_for)) continue;
    const bool ordered = ordering_.precedes(use.launch, next_at_home);
    leftovers.push_back({ordered ? Race::Kind::kReusedByOtherStream : Race::Kind::kFreedInUse, std::move(use),
                         allocation.site});
  }
  freed_.add(allocation.block, allocation.pool, leftovers);
}

void Sanitizer::cache_emptied(int device) {
  const std::lock_guard lock(mutex_);
  freed_.clear_device(device);
}

void Sanitizer::keep_contents(const void* block) {
  const std::lock_guard lock(mutex_);
  if (Allocation* allocation = find(Region(block, 1))) allocation->blank = false;
}

const char* Sanitizer::allocation_site(const Region& region) {
  const std::lock_guard lock(mutex_);
  const Allocation* allocation = find(region);
  return allocation != nullptr ? allocation->site : "an unknown line";
}

Sanitizer::Allocation* Sanitizer::find(const Region& region) {
  const auto after = allocations_.upper_bound(region.begin());
  if (region.empty() || after == allocations_.begin()) return nullptr;
  Allocation& allocation = std::prev(after)->second;
  return region.begin() < allocation.block.end() ? &allocation : nullptr;
}

void Sanitizer::check(Allocation& allocation, const PastUse& use,
                      std::vector<std::shared_ptr<Selection>>& wanted) {
  for (const Leftover& leftover : allocation.inherited) {
    if (ordering_.precedes(leftover.use.launch, use.launch)) continue;
    if (open_waits_.may_order(leftover.use.launch, use.launch)) {
      open_waits_.postpone(Race(leftover.kind, leftover.use, use, leftover.allocation_site),
                           leftover.use.launch, use.launch);
      continue;
    }
    const Leftover reported = leftover;
    freed_.forget(reported.use.launch);
    allocation.inherited.clear();
    throw Race(reported.kind, reported.use, use, reported.allocation_site);
  }
  for (auto earlier = allocation.uses.rbegin(); earlier != allocation.uses.rend(); ++earlier) {
    if (!(earlier->writes || use.writes) || ordering_.precedes(earlier->launch, use.launch)) continue;
    const std::optional<bool> meets = earlier->meets(use);
    const bool is_open = open_waits_.may_order(earlier->launch, use.launch);
    if (meets == true) {
      const Race race(Race::Kind::kUnordered, *earlier, use, allocation.site);
      if (!is_open) throw Race(race);
      open_waits_.postpone(race, earlier->launch, use.launch);
    }
    // Finding a selection waits for its stream, which an open wait would hold up for ever.
    if (meets || is_open) continue;
    for (const auto& selection : {earlier->selection, use.selection}) {
      if (selection && !selection->was_sought()) wanted.push_back(selection);
    }
  }
}

void Sanitizer::remember(Allocation& allocation, const PastUse& use, Preparation& preparation) {
  auto& uses = allocation.uses;
  if (allocation.pinned()) {
    allocation.was_quiet = std::ranges::none_of(uses, [&](const PastUse& earlier) {
      return !ordering_.is_past(earlier.launch) && earlier.region.overlaps(use.region);
    });
    for (auto& download : transfers_.note(use, allocation.site)) preparation.to_reveal.push_back(download);
  }
  // Poisoning waits for the first use: queued at the allocation, it could itself race with that use.
  // Behind an open wait it could hold up the stream that is to end the wait.
  if (std::exchange(allocation.blank, false) && !open_waits_.hold_up(use.launch))
    preparation.to_poison.push_back(allocation.block);
  if (allocation.poisoned && allocation.poisoned->reached()) allocation.poisoned = nullptr;
  if (allocation.poisoned) preparation.to_await.push_back(allocation.poisoned);

  allocation.inherited.clear();
  // Whatever would race with a dropped use races with this one.
  std::erase_if(uses, [&](const PastUse& earlier) {
    return ordering_.is_past(earlier.launch) ||
           ((use.writes || !earlier.writes) && ordering_.precedes(earlier.launch, use.launch) &&
            !use.selection && use.region.covers(earlier.region));
  });
  if (uses.size() >= kUsesPerAllocation) uses.erase(uses.begin(), uses.begin() + kUsesPerAllocation / 4);
  uses.push_back(use);
}

void Sanitizer::launching(LaunchStamp launch, std::span<const Use> uses) {
  const Stream& stream = *launch.stream;
  Preparation preparation;
  std::vector<std::shared_ptr<Selection>> wanted;
  // After a race that may pass, so may the launch's others, and its uses have only to be remembered.
  bool checks = true, finished = false;
  do {
    for (const auto& selection : std::exchange(wanted, {})) {
      if (!selection->was_sought()) selection->find();
    }
    finished = locked([&] {
      launch.lane = ordering_.lane_of(stream);
      for (const Use& use : checks ? uses : std::span<const Use>()) {
        if (Allocation* allocation = find(use.region)) check(*allocation, {use, launch}, wanted);
      }
      if (!wanted.empty()) return;
      launch.time = ordering_.clock_of(stream).tick(launch.lane);
      for (const Use& use : uses) {
        if (Allocation* allocation = find(use.region)) remember(*allocation, {use, launch}, preparation);
      }
    });
    checks &= finished;
  } while (!finished || !wanted.empty());
  prepare(stream, std::move(preparation));
}

void Sanitizer::prepare(const Stream& stream, Preparation preparation) {
  Queue& queue = stream.queue();
  for (auto& fence : preparation.to_await) queue.wait_for(std::move(fence));
  if (preparation.to_poison.empty() && preparation.to_reveal.empty()) return;
  queue.submit(
      make_task([&queue, blocks = preparation.to_poison, downloads = std::move(preparation.to_reveal)] {
        for (const Region& block : blocks) queue.fill(block.begin(), block.end() - block.begin(), kPoison);
        std::ranges::for_each(downloads, &TransferWatch::Download::reveal);
      }));
  const auto done = queue.fence(false);
  const std::lock_guard lock(mutex_);
  for (const Region& block : preparation.to_poison) {
    if (Allocation* allocation = find(block)) allocation->poisoned = done;
  }
}

void Sanitizer::host_uses(const char* operation, const char* site, const Use& use) {
  locked([&] {
    // Transfers, which are all that can race with the host, select nothing.
    std::vector<std::shared_ptr<Selection>> none;
    if (Allocation* allocation = find(use.region))
      check(*allocation, {use, {operation, site, nullptr}}, none);
  });
}

void Sanitizer::hold_back_download(const Stream& stream, const Region& region,
                                   std::shared_ptr<char[]> staged) {
  {
    const std::lock_guard lock(mutex_);
    const size_t lane = ordering_.lane_of(stream);
    const LaunchStamp launch{"", "", &stream, lane, ordering_.clock_of(stream)[lane]};
    const Allocation* allocation = find(region);
    transfers_.hold_back(
        {{{region, true}, launch}, std::move(staged), allocation != nullptr ? allocation->site : ""});
    if (allocation != nullptr && allocation->was_quiet) return poison(region);
  }
  stream.queue().submit(make_task([region] { poison(region); }));
}

}  // namespace anypu::runtime
