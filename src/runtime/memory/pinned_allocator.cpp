#include "runtime/memory/pinned_allocator.h"

#include <bit>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

namespace anypu::runtime {

PinnedAllocator::~PinnedAllocator() {
  for (const auto& [address, block] : blocks_) memory_.unmap(address);
}

void* PinnedAllocator::allocate(size_t bytes) {
  if (bytes < 1ULL << 60) {
    const size_t size = std::bit_ceil(std::max<size_t>(bytes, sysconf(_SC_PAGESIZE)));
    if (void* address = try_allocate(size)) return address;
    empty_cache();
    if (void* address = try_allocate(size)) return address;
  }
  throw OutOfMemory("Out of host memory. Tried to pin " + format_size(bytes) + ", and " +
                    format_size(available_host_memory()) + " is available.");
}

void* PinnedAllocator::try_allocate(size_t size) {
  const std::lock_guard lock(mutex_);
  auto& cached = cached_[size];
  if (cached.empty()) reclaim_finished_blocks();
  if (cached.empty()) {
    void* fresh = memory_.map(size, /*inherited=*/true);
    if (fresh == nullptr) return nullptr;
    blocks_[fresh].size = size;
    stats_.allocations.add(1);
    stats_.allocated_bytes.add(size);
    cached.push_back(fresh);
  }
  void* address = cached.back();
  cached.pop_back();
  stats_.active_requests.add(1);
  stats_.active_bytes.add(size);
  return address;
}

void PinnedAllocator::free(void* address) {
  const std::lock_guard lock(mutex_);
  unfinished_.push_back(address);
}

void PinnedAllocator::reclaim_finished_blocks() {
  std::erase_if(unfinished_, [this](void* address) {
    PinnedBlock& block = blocks_.at(address);
    std::erase_if(block.transfers, [](const auto& transfer) { return transfer.second->reached(); });
    std::erase_if(block.keepers, [](const auto& keeper) { return keeper.expired(); });
    if (!block.transfers.empty() || !block.keepers.empty()) return false;
    cached_[block.size].push_back(address);
    stats_.active_requests.add(-1);
    stats_.active_bytes.add(-block.size);
    return true;
  });
}

void* PinnedAllocator::find_block(const void* address) const {
  auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return nullptr;
  const auto& [start, block] = *--after;
  return address < static_cast<char*>(start) + block.size ? start : nullptr;
}

void* PinnedAllocator::block_of(const void* address) const {
  const std::lock_guard lock(mutex_);
  return find_block(address);
}

bool PinnedAllocator::record_transfer(const void* address, const Stream& stream) {
  const std::lock_guard lock(mutex_);
  void* start = find_block(address);
  if (start != nullptr) blocks_.at(start).transfers[&stream] = stream.queue().fence(false);
  return start != nullptr;
}

void PinnedAllocator::keep_for(const void* address, std::weak_ptr<const void> keeper) {
  const std::lock_guard lock(mutex_);
  void* start = find_block(address);
  if (start == nullptr) return;
  auto& keepers = blocks_.at(start).keepers;
  std::erase_if(keepers, [](const auto& earlier) { return earlier.expired(); });
  keepers.push_back(std::move(keeper));
}

void PinnedAllocator::empty_cache() {
  const std::lock_guard lock(mutex_);
  reclaim_finished_blocks();
  for (const auto& [size, addresses] : cached_) {
    for (void* address : addresses) {
      blocks_.erase(address);
      memory_.unmap(address);
      stats_.allocations.add(-1);
      stats_.allocated_bytes.add(-size);
    }
  }
  cached_.clear();
}

PinnedStats PinnedAllocator::stats() {
  const std::lock_guard lock(mutex_);
  reclaim_finished_blocks();
  return stats_;
}

void PinnedAllocator::reset_peak_stats() {
  const std::lock_guard lock(mutex_);
  reclaim_finished_blocks();
  for (Stat* stat :
       {&stats_.active_requests, &stats_.active_bytes, &stats_.allocations, &stats_.allocated_bytes}) {
    stat->peak = stat->current;
  }
}

void PinnedAllocator::reset_accumulated_stats() {
  const std::lock_guard lock(mutex_);
  reclaim_finished_blocks();
  for (Stat* stat :
       {&stats_.active_requests, &stats_.active_bytes, &stats_.allocations, &stats_.allocated_bytes}) {
    stat->allocated = stat->freed = 0;
  }
}

}  // namespace anypu::runtime
