#include "runtime/memory/caching_allocator.h"

#include <bit>

#include "base/error.h"
#include "base/text.h"
#include "runtime/sanitizer/sanitizer.h"

namespace anypu::runtime {
namespace {

constexpr size_t kMiB = 1U << 20;
constexpr size_t kLargestSmallBlock = kMiB;

constexpr size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

constexpr size_t segment_size_for(size_t block_size) {
  if (block_size <= kLargestSmallBlock) return 2 * kMiB;
  return block_size < 10 * kMiB ? 20 * kMiB : round_up(block_size, 2 * kMiB);
}

}  // namespace

CachingAllocator::~CachingAllocator() {
  reclaim_finished_blocks();
  for (const auto& [address, segment] : segments_)
    executor_.unmap_segment(const_cast<void*>(address), segment.size);
  for (const auto& [address, size] : retired_) executor_.unmap_segment(address, size);
}

size_t CachingAllocator::rounded_size(size_t bytes) const {
  const size_t padded = std::max<size_t>(bytes + config_.padding, 1);
  const size_t step = options_.power2_divisions > 1 ? std::bit_floor(padded) / options_.power2_divisions : 0;
  return round_up(padded, std::max<size_t>(step, 512));
}

Block* CachingAllocator::allocate(size_t bytes, const Stream& stream, PoolId pool) {
  if (bytes >= 1ULL << 60) throw OutOfMemory("NPU out of memory. Tried to allocate more than 1EB memory.");
  // Outside the mutex, since it may take an interpreter's lock.
  const auto gather = gather_context_.load();
  const std::shared_ptr<void> context = gather != nullptr ? gather() : nullptr;
  if (Block* block = try_allocate(bytes, stream, pool, context)) return block;
  {
    const std::lock_guard lock(mutex_);
    ++stats_.num_alloc_retries;
  }
  empty_cache();
  if (Block* block = try_allocate(bytes, stream, pool, context)) return block;
  const std::lock_guard lock(mutex_);
  ++stats_.num_ooms;
  throw OutOfMemory(describe_exhaustion(bytes));
}

Block* CachingAllocator::try_allocate(size_t bytes, const Stream& stream, PoolId pool,
                                      const std::shared_ptr<void>& context) {
  const std::lock_guard lock(mutex_);
  const size_t size = rounded_size(bytes);
  const bool small = size <= kLargestSmallBlock;
  BlockPool& source = small ? pools(pool).small : pools(pool).large;
  if (!awaited_.empty()) reclaim_finished_blocks();
  Block* block = source.take(size, &stream, options_.max_split_size);
  if (block == nullptr) {
    if (!add_segment(segment_size_for(size), source, stream)) return nullptr;
    block = source.take(size, &stream, options_.max_split_size);
  }
  block->owner = this;
  block->allocation = {config_.device, ++allocations_made_};
  block->requested = bytes;
  block->format = -1;
  block->context = context;
  note("alloc", *block, bytes);
  block->oversize = block->size >= options_.max_split_size;
  stats_.oversize_allocations.add(block->oversize ? 1 : 0);
  stats_.allocation.add(small, 1);
  stats_.active.add(small, 1);
  stats_.allocated_bytes.add(small, block->size);
  stats_.active_bytes.add(small, block->size);
  stats_.requested_bytes.add(small, bytes);
  recent_peaks_ = {std::max(recent_peaks_.first, stats_.allocated_bytes[0].current),
                   std::max(recent_peaks_.second, stats_.reserved_bytes[0].current)};
  return block;
}

bool CachingAllocator::add_segment(size_t size, BlockPool& pool, const Stream& stream) {
  if (stats_.reserved_bytes[0].current + size > allowed_bytes()) return false;
  void* address = executor_.map_segment(config_.device, size);
  if (address == nullptr) return false;
  const Block* first = pool.add_segment(static_cast<char*>(address), size, &stream);
  segments_[address] = {size, first, size >= options_.max_split_size};
  stats_.oversize_segments.add(segments_[address].oversize ? 1 : 0);
  stats_.segment.add(first->small, 1);
  stats_.reserved_bytes.add(first->small, size);
  note("segment_alloc", *first, size);
  return true;
}

void CachingAllocator::remove_free_segments(BlockPool& pool, std::vector<std::pair<char*, size_t>>& removed) {
  pool.remove_free_segments([&](const Block& whole) {
    note("segment_free", whole, whole.size);
    stats_.oversize_segments.add(segments_.extract(whole.address).mapped().oversize ? -1 : 0);
    stats_.segment.add(whole.small, -1);
    stats_.reserved_bytes.add(whole.small, -whole.size);
    ++segments_returned_;
    removed.emplace_back(whole.address, whole.size);
  });
}

void CachingAllocator::free(Block* block) {
  const std::lock_guard lock(mutex_);
  if (config_.sanitizer != nullptr) config_.sanitizer->freed(block->address, block->other_streams);
  note("free_requested", *block, block->requested);
  stats_.oversize_allocations.add(block->oversize ? -1 : 0);
  stats_.allocation.add(block->small, -1);
  stats_.allocated_bytes.add(block->small, -block->size);
  block->unfinished_streams = block->other_streams.size();
  for (const Stream* stream : block->other_streams) {
    // A captured stream has not done its work, and nothing later in the capture is known to follow it.
    Capture* const capture = stream->capture();
    awaited_[stream].emplace_back(capture != nullptr ? capture->end_fence() : stream->queue().fence(false),
                                  block);
  }
  block->other_streams.clear();
  if (block->unfinished_streams == 0) reclaim(block);
}

void CachingAllocator::reclaim_finished_blocks() {
  for (auto entry = awaited_.begin(); entry != awaited_.end();) {
    auto& blocks = entry->second;
    for (; !blocks.empty() && blocks.front().first->reached(); blocks.pop_front()) {
      Block* block = blocks.front().second;
      if (--block->unfinished_streams == 0) reclaim(block);
    }
    entry = blocks.empty() ? awaited_.erase(entry) : std::next(entry);
  }
}

void CachingAllocator::reclaim(Block* block) {
  stats_.active.add(block->small, -1);
  stats_.active_bytes.add(block->small, -block->size);
  stats_.requested_bytes.add(block->small, -block->requested);
  note("free_completed", *block, block->requested);
  block->context = nullptr;
  block->pool->give_back(block);
}

void CachingAllocator::record_stream(Block* block, const Stream& stream) {
  const std::lock_guard lock(mutex_);
  auto& streams = block->other_streams;
  if (&stream != block->stream && std::ranges::count(streams, &stream) == 0) streams.push_back(&stream);
}

void CachingAllocator::erase_stream(Block* block, const Stream& stream) {
  const std::lock_guard lock(mutex_);
  std::erase(block->other_streams, &stream);
}

void CachingAllocator::empty_cache() {
  config_.drain_device();
  if (config_.sanitizer != nullptr) config_.sanitizer->cache_emptied(config_.device);
  std::vector<std::pair<char*, size_t>> unused;
  {
    const std::lock_guard lock(mutex_);
    reclaim_finished_blocks();
    unused.swap(retired_);
    for (auto entry = pools_.begin(); entry != pools_.end();) {
      Pools& pools = entry->second;
      if (pools.users == 0) {
        remove_free_segments(pools.small, unused);
        remove_free_segments(pools.large, unused);
      }
      entry = pools.users == 0 && pools.small.empty() && pools.large.empty() ? pools_.erase(entry)
                                                                             : std::next(entry);
    }
  }
  try {
    // Another thread may have used and freed one of them since the first wait.
    config_.drain_device();
  } catch (...) {
    const std::lock_guard lock(mutex_);
    retired_.insert(retired_.end(), unused.begin(), unused.end());
    throw;
  }
  for (const auto& [address, size] : unused) executor_.unmap_segment(address, size);
}

bool CachingAllocator::owns(const void* address) const {
  const std::lock_guard lock(mutex_);
  auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return false;
  const auto& [start, segment] = *--after;
  return address < static_cast<const char*>(start) + segment.size;
}

void CachingAllocator::retain_pool(PoolId pool) {
  const std::lock_guard lock(mutex_);
  ++pools(pool).users;
}

void CachingAllocator::release_pool(PoolId pool) {
  const std::lock_guard lock(mutex_);
  --pools(pool).users;
}

void CachingAllocator::set_options(const AllocatorOptions& options) {
  const std::lock_guard lock(mutex_);
  options_ = options;
}

AllocatorOptions CachingAllocator::options() const {
  const std::lock_guard lock(mutex_);
  return options_;
}

void CachingAllocator::set_fraction(double fraction) {
  if (!(fraction >= 0 && fraction <= 1)) {
    throw std::invalid_argument("the memory fraction must be from 0 to 1, not " + std::to_string(fraction));
  }
  const std::lock_guard lock(mutex_);
  fraction_ = fraction;
}

double CachingAllocator::fraction() const {
  const std::lock_guard lock(mutex_);
  return fraction_;
}

uint64_t CachingAllocator::allowed_bytes() const {
  return static_cast<uint64_t>(fraction_ * static_cast<double>(config_.capacity));
}

uint64_t CachingAllocator::unreserved_bytes() const {
  const std::lock_guard lock(mutex_);
  return config_.capacity - stats_.reserved_bytes[0].current;
}

MemoryStats CachingAllocator::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

std::pair<int64_t, int64_t> CachingAllocator::take_recent_peaks() {
  const std::lock_guard lock(mutex_);
  return std::exchange(recent_peaks_, {stats_.allocated_bytes[0].current, stats_.reserved_bytes[0].current});
}

void CachingAllocator::reset_peak_stats() {
  const std::lock_guard lock(mutex_);
  stats_.reset_peaks();
}

void CachingAllocator::reset_accumulated_stats() {
  const std::lock_guard lock(mutex_);
  stats_.reset_accumulated();
}

std::string CachingAllocator::describe_exhaustion(size_t bytes) const {
  const size_t segment = segment_size_for(rounded_size(bytes));
  const uint64_t reserved = stats_.reserved_bytes[0].current;
  // Programs parse the bracket, so its fields are the vendor's.
  std::string text = "NPU out of memory. Tried to allocate " + format_size(segment) + " (NPU " +
                     std::to_string(config_.device) + "; " + format_size(config_.capacity) +
                     " total capacity; " + format_size(stats_.allocated_bytes[0].current) +
                     " already allocated; " + format_size(stats_.active_bytes[0].current) +
                     " current active; " + format_size(config_.capacity - reserved) + " free; ";
  if (fraction_ < 1) text += format_size(allowed_bytes()) + " allowed; ";
  text += format_size(reserved) + " reserved in total by PyTorch). ";
  if (reserved + segment <= allowed_bytes()) {
    return text + "The device has room, but this machine has too little free memory to back it.";
  }
  return text +
         "Far more reserved than allocated means fragmentation, which max_split_size_mb limits on a card.";
}

}  // namespace anypu::runtime
