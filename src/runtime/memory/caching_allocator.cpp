#include "runtime/memory/caching_allocator.h"

#include <bit>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "runtime/sanitizer/sanitizer.h"

namespace anypu::runtime {

CachingAllocator::CachingAllocator(Executor& executor, Config config, const AllocatorOptions& options)
    : executor_(executor), config_(std::move(config)), fraction_(options.fraction), options_(options) {}

size_t CachingAllocator::rounded_size(size_t bytes) const {
  const size_t padded = std::max<size_t>(bytes + config_.padding, 1);
  const size_t magnitude = std::bit_width(padded / (2 * kMiB));
  const size_t divisions =
      options_.power2_divisions[std::min(magnitude, options_.power2_divisions.size() - 1)];
  if (divisions <= 1) return round_up(padded, 512);
  return round_up(padded, std::max<size_t>(std::bit_floor(padded) / divisions, 512));
}

Block* CachingAllocator::allocate(size_t bytes, const Stream& stream, PoolId pool) {
  if (bytes >= 1ULL << 60) throw OutOfMemory("NPU out of memory. Tried to allocate more than 1EB memory.");
  // Outside the mutex, since it may take an interpreter's lock.
  const auto gather = gather_context_.load();
  const Request request{bytes, stream, pool, gather != nullptr ? gather() : nullptr};
  Block* block = try_allocate(request, Attempt::kFirst);
  return block != nullptr ? block : allocate_when_short(request);
}

Block* CachingAllocator::try_allocate(const Request& request, Attempt attempt) {
  constexpr size_t kMostLazyBlocks = 512;
  const std::lock_guard lock(mutex_);
  const size_t size = rounded_size(request.bytes);
  BlockPool& source = pool_for(request.pool, size);
  const bool postpones =
      options_.reclaims_lazily &&
      std::cmp_less_equal(stats_.active[0].current - stats_.allocation[0].current, kMostLazyBlocks);
  if (!awaited_.empty() && !postpones) reclaim_finished_blocks();
  Block* block = source.find(size, &request.stream, options_);
  if (block == nullptr && postpones) {
    reclaim_finished_blocks();
    block = source.find(size, &request.stream, options_);
  }
  if (block == nullptr && (attempt == Attempt::kLater || !is_collection_due()))
    block = grow(size, source, request.stream);
  return block != nullptr ? hand_out(block, size, request) : nullptr;
}

// The vendor's steps, from the cheapest on.
Block* CachingAllocator::allocate_when_short(const Request& request) {
  const auto retry_after = [&](auto retire_some) {
    std::unique_lock lock(mutex_);
    retire_some();
    const bool has_retired = !retired_.segments.empty() || !retired_.pages.empty();
    lock.unlock();
    if (has_retired) unmap_retired();
    return try_allocate(request, Attempt::kLater);
  };
  if (Block* block = retry_after([&] { retire_old_segments(); })) return block;
  if (Block* block = borrow_from_other_pools(request)) return block;
  if (Block* block = retry_after([&] { retire_oversize_segments(request); })) return block;
  empty_cache();
  if (Block* block = retry_after([&] { ++stats_.num_alloc_retries; })) return block;
  const std::lock_guard lock(mutex_);
  ++stats_.num_ooms;
  throw OutOfMemory(describe_exhaustion(request.bytes));
}

Block* CachingAllocator::borrow_from_other_pools(const Request& request) {
  const std::lock_guard lock(mutex_);
  const size_t size = rounded_size(request.bytes);
  for (const auto& [id, lender] : pools_) {
    if (!lender.lends || request.pool != PoolId()) continue;
    if (Block* block = pool_for(id, size).find(size, &request.stream, options_))
      return hand_out(block, size, request);
  }
  return nullptr;
}

Block* CachingAllocator::hand_out(Block* block, size_t size, const Request& request) {
  block = block->pool->take(block, size, options_);
  const size_t bytes = request.bytes;
  const bool small = block->small;
  block->owner = this;
  block->allocation = {config_.device, ++allocations_made_};
  block->requested = bytes;
  block->format = -1;
  block->context = request.context;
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

void CachingAllocator::free(Block* block) {
  const std::lock_guard lock(mutex_);
  if (config_.sanitizer != nullptr) config_.sanitizer->freed(block->address, block->other_streams);
  note("free_requested", *block, block->requested);
  stats_.oversize_allocations.add(block->oversize ? -1 : 0);
  stats_.allocation.add(block->small, -1);
  stats_.allocated_bytes.add(block->small, -block->size);
  if (std::exchange(block->is_untouched, false)) block->other_streams.clear();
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

void CachingAllocator::retain_pool(PoolId pool) {
  const std::lock_guard lock(mutex_);
  ++pools(pool).users;
}

void CachingAllocator::release_pool(PoolId pool) {
  const std::lock_guard lock(mutex_);
  --pools(pool).users;
}

int CachingAllocator::pool_users(PoolId pool) const {
  const std::lock_guard lock(mutex_);
  return pools_.contains(pool) ? pools_.at(pool).users : 0;
}

void CachingAllocator::set_pool_habits(PoolId pool, bool lends, bool never_splits) {
  const std::lock_guard lock(mutex_);
  Pools& both = pools(pool);
  both.lends = lends;
  both.small.never_splits = both.large.never_splits = never_splits;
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
  return config_.capacity - backed_bytes();
}

int64_t CachingAllocator::bytes_lacking_for(size_t bytes) const {
  const std::lock_guard lock(mutex_);
  const size_t size = rounded_size(bytes);
  const size_t segment = round_up(segment_size_for(size), options_.expandable ? page_size_for(size) : 1);
  return std::max<int64_t>(static_cast<int64_t>(backed_bytes() + segment - allowed_bytes()), 0);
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
                     " current active; " + format_size(config_.capacity - backed_bytes()) + " free; ";
  if (fraction_ < 1) text += format_size(allowed_bytes()) + " allowed; ";
  text += format_size(reserved) + " reserved in total by PyTorch). ";
  const size_t page = options_.expandable ? page_size_for(rounded_size(bytes)) : 1;
  if (backed_bytes() + round_up(segment, page) <= allowed_bytes()) {
    return text + "The device has room, but this machine has too little free memory to back it.";
  }
  return text +
         "Far more reserved than allocated means fragmentation, which expandable_segments:True or "
         "max_split_size_mb in PYTORCH_NPU_ALLOC_CONF limits.";
}

}  // namespace anypu::runtime
