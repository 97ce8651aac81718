// Segments that can give up their memory and keep their addresses, as a serving engine's sleep mode needs.

#include <stdexcept>

#include "base/error.h"
#include "base/text.h"
#include "runtime/memory/caching_allocator.h"

namespace anypu::runtime {
namespace {

constexpr size_t kSleepingPage = 2 * kMiB;

}  // namespace

void CachingAllocator::let_pool_sleep(PoolId pool) {
  const std::lock_guard lock(mutex_);
  pools(pool).small.can_sleep = pools(pool).large.can_sleep = true;
}

void* CachingAllocator::map_for(const BlockPool& pool, size_t bytes) {
  if (!pool.can_sleep) return executor_.map_segment(config_.device, bytes);
  const size_t whole = round_up(bytes, kSleepingPage);
  auto* address = static_cast<char*>(executor_.reserve_addresses(config_.device, whole));
  if (address == nullptr) return nullptr;
  if (!executor_.map_pages(config_.device, address, whole, kSleepingPage)) {
    executor_.release_addresses(address, whole);
    return nullptr;
  }
  is_asleep_[address] = false;
  return address;
}

void CachingAllocator::unmap_segment(char* address, size_t bytes) {
  std::unique_lock lock(mutex_);
  const auto sleeper = is_asleep_.extract(address);
  lock.unlock();
  if (sleeper.empty()) return executor_.unmap_segment(address, bytes);
  if (!sleeper.mapped()) executor_.unmap_pages(address, round_up(bytes, kSleepingPage), kSleepingPage);
  executor_.release_addresses(address, round_up(bytes, kSleepingPage));
}

bool CachingAllocator::is_asleep(const void* address) const {
  const std::lock_guard lock(mutex_);
  const auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return false;
  const auto& [start, segment] = *std::prev(after);
  const auto sleeper = is_asleep_.find(start);
  return sleeper != is_asleep_.end() && sleeper->second && address < segment.first->address + segment.size;
}

void CachingAllocator::set_asleep(void* address, bool asleep) {
  if (asleep) config_.drain_device();
  const std::lock_guard lock(mutex_);
  const auto sleeper = is_asleep_.find(address);
  if (sleeper == is_asleep_.end() || !segments_.contains(address))
    throw std::invalid_argument("no segment of a pluggable allocator starts at this address");
  if (sleeper->second == asleep)
    throw std::invalid_argument(asleep ? "the segment has no memory to release"
                                       : "the segment has its memory");
  Segment& segment = segments_.at(address);
  const size_t whole = round_up(segment.size, kSleepingPage);
  if (asleep) {
    executor_.unmap_pages(static_cast<char*>(address), whole, kSleepingPage);
    ++segments_returned_;
  } else if (backed_bytes() + segment.size > config_.capacity ||
             !executor_.map_pages(config_.device, static_cast<char*>(address), whole, kSleepingPage)) {
    throw OutOfMemory("NPU out of memory. Tried to map " + format_size(segment.size) + " again, with " +
                      format_size(config_.capacity - backed_bytes()) + " free.");
  }
  sleeper->second = asleep;
  segment.serials = {asleep ? 0 : ++mappings_made_};
  bytes_asleep_ = asleep ? bytes_asleep_ + segment.size : bytes_asleep_ - segment.size;
  config_.on_reserved(backed_bytes());
}

}  // namespace anypu::runtime
