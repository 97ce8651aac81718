// How the caching allocator gets memory from the executor, and gives it back.

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "runtime/memory/caching_allocator.h"
#include "runtime/sanitizer/sanitizer.h"

namespace anypu::runtime {
namespace {

constexpr size_t kSmallSegment = 2 * kMiB, kGigabytePage = 1024 * kMiB;

}  // namespace

CachingAllocator::~CachingAllocator() {
  reclaim_finished_blocks();
  unmap(retired_);
  for (const auto& [address, segment] : segments_) {
    char* const start = segment.first->address;
    if (segment.first->page_size == 0) {
      unmap_segment(start, segment.size);
      continue;
    }
    for (size_t page = 0; page < segment.serials.size(); ++page) {
      if (segment.serials[page] != 0)
        executor_.unmap_pages(start + page * segment.page_size, segment.page_size, segment.page_size);
    }
    executor_.release_addresses(start, segment.size);
  }
}

size_t CachingAllocator::segment_size_for(size_t block_size) const {
  if (block_size <= kMiB) return kSmallSegment;
  if (options_.gigabyte_pages) return round_up(block_size, kGigabytePage);
  return block_size < 10 * kMiB ? options_.large_segment_size : round_up(block_size, 2 * kMiB);
}

size_t CachingAllocator::page_size_for(size_t block_size) const {
  if (block_size <= kMiB) return kSmallSegment;
  if (options_.gigabyte_pages) return kGigabytePage;
  const bool is_usual = options_.large_segment_size == kUsualLargeSegment;
  return round_up(is_usual ? options_.older_page_size : options_.large_segment_size, 2 * kMiB);
}

Block* CachingAllocator::grow(size_t size, BlockPool& pool, const Stream& stream) {
  // A card judges by a plain segment's size, even if it would expand by less.
  const uint64_t wanted = stats_.reserved_bytes[0].current + segment_size_for(size);
  if (fraction_ < 1 && wanted > allowed_bytes()) return nullptr;
  if (options_.rejects_early &&
      static_cast<double>(wanted) > options_.fraction * static_cast<double>(config_.capacity)) {
    ++stats_.num_oom_rejections;
    throw OutOfMemory("NPU out of memory. A request for " + format_size(size) +
                      " was preemptively rejected, since it would pass per_process_memory_fraction.");
  }
  return options_.expandable && !pool.can_sleep ? expand(size, pool, stream)
                                                : add_segment(size, pool, stream);
}

Block* CachingAllocator::add_segment(size_t size, BlockPool& pool, const Stream& stream) {
  const size_t bytes = segment_size_for(size);
  if (backed_bytes() + bytes > config_.capacity) return nullptr;
  void* address = map_for(pool, bytes);
  if (address == nullptr) return nullptr;
  Block* whole = pool.add_segment(static_cast<char*>(address), bytes, &stream);
  const bool oversize = bytes >= options_.max_split_size;
  segments_[address] = {bytes, whole, oversize, bytes, {++mappings_made_}};
  stats_.oversize_segments.add(oversize ? 1 : 0);
  stats_.segment.add(whole->small, 1);
  count_mapping("segment_alloc", *whole, static_cast<int64_t>(bytes));
  return whole;
}

Block* CachingAllocator::add_expandable_segment(size_t size, BlockPool& pool, const Stream& stream) {
  const size_t page = page_size_for(size);
  // The extra eighth makes up for the gaps between live blocks.
  const size_t bytes = round_up(config_.capacity + config_.capacity / 8, page);
  void* address = executor_.reserve_addresses(config_.device, bytes);
  if (address == nullptr) return nullptr;
  Block* gap = pool.add_segment(static_cast<char*>(address), bytes, &stream, page);
  segments_[address] = {bytes, gap, false, page, {}};
  return gap;
}

Block* CachingAllocator::expand(size_t size, BlockPool& pool, const Stream& stream) {
  if (size > config_.capacity) return nullptr;
  Block* room = pool.find_room(size, &stream);
  if (room == nullptr) room = add_expandable_segment(size, pool, stream);
  // Unlike a card, a process can run out of addresses, as with a pool for each of a thousand graphs.
  if (room == nullptr) return add_segment(size, pool, stream);
  while (!room->free || room->size < size) {
    Block* gap = room->free ? room->next : room;
    const size_t bytes = std::min(gap->size, round_up(size - (room->free ? room->size : 0), gap->page_size));
    if (backed_bytes() + bytes > config_.capacity ||
        !executor_.map_pages(config_.device, gap->address, bytes, gap->page_size)) {
      if (!gap->is_split()) forget_segment(gap);
      return nullptr;
    }
    set_serials(gap->address, bytes, ++mappings_made_);
    count_mapping("segment_map", *gap, static_cast<int64_t>(bytes));
    room = pool.mark_mapped(gap, bytes);
  }
  return room;
}

void CachingAllocator::count_mapping(const char* action, const Block& block, int64_t bytes) {
  note(action, block, std::abs(bytes));
  stats_.reserved_bytes.add(block.small, bytes);
  ++(bytes > 0 ? stats_.num_device_alloc : stats_.num_device_free);
  if (bytes < 0) ++segments_returned_;
  config_.on_reserved(backed_bytes());
}

void CachingAllocator::set_serials(const char* address, size_t bytes, uint64_t serial) {
  Segment& segment = std::prev(segments_.upper_bound(address))->second;
  const size_t first = (address - segment.first->address) / segment.page_size;
  const size_t count = bytes / segment.page_size;
  segment.serials.resize(std::max(segment.serials.size(), first + count));
  std::ranges::fill(std::span(segment.serials).subspan(first, count), serial);
}

std::optional<CachingAllocator::Page> CachingAllocator::page_at(const void* address) const {
  const std::lock_guard lock(mutex_);
  const auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return std::nullopt;
  const Segment& segment = std::prev(after)->second;
  char* const start = segment.first->address;
  const size_t page = (static_cast<const char*>(address) - start) / segment.page_size;
  if (page >= segment.serials.size() || segment.serials[page] == 0) return std::nullopt;
  return Page{start, segment.size, start + page * segment.page_size, segment.page_size,
              segment.serials[page]};
}

std::optional<PoolId> CachingAllocator::pool_of_segment(const void* address) const {
  const std::lock_guard lock(mutex_);
  const auto found = segments_.find(address);
  return found == segments_.end() ? std::nullopt : std::optional(found->second.first->pool->id());
}

bool CachingAllocator::owns(const void* address, size_t bytes) const {
  const char* const end = static_cast<const char*>(address) + bytes;
  for (auto page = page_at(address); page; page = page_at(page->start + page->size)) {
    if (end <= page->start + page->size) return true;
  }
  return false;
}

void CachingAllocator::retire(Block* free_block) {
  BlockPool& pool = *free_block->pool;
  if (free_block->page_size != 0) {
    const void* segment = std::prev(segments_.upper_bound(free_block->address))->first;
    Block* pages = pool.mark_leaving(free_block, static_cast<const char*>(segment));
    if (pages == nullptr) return;
    set_serials(pages->address, pages->size, 0);
    count_mapping("segment_unmap", *pages, -static_cast<int64_t>(pages->size));
    retired_.pages.push_back(pages);
  } else if (!free_block->is_split()) {
    const Segment segment = segments_.extract(free_block->address).mapped();
    if (segment.serials.front() == 0) bytes_asleep_ -= segment.size;
    stats_.oversize_segments.add(segment.oversize ? -1 : 0);
    stats_.segment.add(free_block->small, -1);
    count_mapping("segment_free", *free_block, -static_cast<int64_t>(free_block->size));
    retired_.segments.emplace_back(free_block->address, free_block->size);
    pool.remove_segment(free_block);
  }
}

void CachingAllocator::retire_free_memory(Pools& pools) {
  if (pools.users > 0) return;
  for (const BlockPool* pool : {&pools.small, &pools.large}) {
    for (Block* block : pool->free_blocks()) retire(block);
  }
}

bool CachingAllocator::is_collection_due() const {
  return options_.collection_threshold > 0 && fraction_ < 1 &&
         static_cast<double>(stats_.reserved_bytes[0].current) >
             options_.collection_threshold * static_cast<double>(allowed_bytes());
}

// In rounds, each of which takes all that have been free for longer than the average.
void CachingAllocator::retire_old_segments() {
  const BlockPool& pool = pools({}).large;
  while (is_collection_due()) {
    std::vector<Block*> unused = pool.free_blocks();
    std::erase_if(unused, [](const Block* block) { return block->is_split() || block->page_size != 0; });
    if (unused.empty()) return;
    uint64_t ages = 0;
    for (const Block* block : unused) ages += pool.age_of(*block);
    for (Block* block : unused) {
      if (pool.age_of(*block) * unused.size() >= ages) retire(block);
    }
  }
}

// The smallest one that makes room, or else the largest ones until they do together.
void CachingAllocator::retire_oversize_segments(const Request& request) {
  if (request.pool != PoolId()) return;
  const size_t size = rounded_size(request.bytes), wanted = std::max(size, options_.max_split_size);
  std::vector<Block*> unused = pool_for({}, size).free_blocks();
  std::erase_if(unused, [&](const Block* block) {
    return block->stream != &request.stream || block->size < options_.max_split_size;
  });
  const auto enough = std::ranges::lower_bound(unused, wanted, {}, &Block::size);
  if (enough != unused.end()) return retire(*enough);
  for (size_t released = 0; released < wanted && !unused.empty(); unused.pop_back()) {
    released += unused.back()->size;
    retire(unused.back());
  }
}

void CachingAllocator::forget_segment(Block* gap) {
  executor_.release_addresses(gap->address, gap->size);
  segments_.erase(gap->address);
  gap->pool->remove_segment(gap);
}

void CachingAllocator::unmap(const Retired& retired) {
  for (const auto& [address, size] : retired.segments) unmap_segment(address, size);
  for (const Block* pages : retired.pages)
    executor_.unmap_pages(pages->address, pages->size, pages->page_size);
  const std::lock_guard lock(mutex_);
  for (Block* pages : retired.pages) {
    Block* gap = pages->pool->mark_unmapped(pages);
    if (!gap->is_split()) forget_segment(gap);
  }
  std::erase_if(pools_, [](const auto& entry) {
    return entry.second.users == 0 && entry.second.small.empty() && entry.second.large.empty();
  });
}

void CachingAllocator::unmap_retired() {
  std::unique_lock lock(mutex_);
  const Retired retired = std::exchange(retired_, {});
  lock.unlock();
  try {
    config_.drain_device();
  } catch (...) {
    lock.lock();
    std::ranges::copy(retired.segments, std::back_inserter(retired_.segments));
    std::ranges::copy(retired.pages, std::back_inserter(retired_.pages));
    throw;
  }
  if (config_.sanitizer != nullptr) config_.sanitizer->cache_emptied(config_.device);
  unmap(retired);
}

void CachingAllocator::empty_cache() {
  config_.drain_device();
  {
    const std::lock_guard lock(mutex_);
    ++stats_.num_sync_all_streams;
    reclaim_finished_blocks();
    for (auto& [id, pools] : pools_) retire_free_memory(pools);
  }
  // It waits again, since another thread may have used and freed a block since the first wait.
  unmap_retired();
}

void CachingAllocator::empty_pool(PoolId pool) {
  std::unique_lock lock(mutex_);
  reclaim_finished_blocks();
  retire_free_memory(pools(pool));
  if (!config_.is_device_idle()) return;
  const Retired retired = std::exchange(retired_, {});
  lock.unlock();
  if (config_.sanitizer != nullptr) config_.sanitizer->cache_emptied(config_.device);
  unmap(retired);
}

}  // namespace anypu::runtime
