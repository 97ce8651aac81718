// The caching allocator's history and snapshots.

#include "runtime/memory/memory_snapshot.h"

#include <algorithm>

#include "runtime/memory/caching_allocator.h"

namespace anypu::runtime {

void CachingAllocator::record_history(size_t most_steps, std::shared_ptr<void> (*context)()) {
  const std::lock_guard lock(mutex_);
  most_steps_ = most_steps;
  gather_context_ = context;
  while (history_.size() > most_steps_) history_.pop_front();
}

void CachingAllocator::note(const char* action, const Block& block, size_t size) {
  if (most_steps_ == 0) return;
  if (history_.size() == most_steps_) history_.pop_front();
  history_.push_back({action, block.address, size, block.stream, block.pool->id(), block.context,
                      std::chrono::system_clock::now()});
}

std::vector<AllocationId> CachingAllocator::live_allocations() const {
  const std::lock_guard lock(mutex_);
  std::vector<AllocationId> live;
  for (const auto& [address, segment] : segments_) {
    for (const Block* block = segment.first; block != nullptr; block = block->next) {
      if (!block->free && block->backing == Backing::kMapped) live.push_back(block->allocation);
    }
  }
  std::ranges::sort(live);
  return live;
}

MemorySnapshot CachingAllocator::snapshot() const {
  const std::lock_guard lock(mutex_);
  MemorySnapshot snapshot{.history = history_};
  for (const auto& [address, segment] : segments_) {
    for (const Block* block = segment.first; block != nullptr; block = block->next) {
      if (block->backing != Backing::kMapped) continue;
      if (block->previous == nullptr || block->previous->backing != Backing::kMapped) {
        snapshot.segments.push_back(
            {block->address, 0, block->stream, block->small, block->pool->id(), block->page_size != 0});
      }
      snapshot.segments.back().size += block->size;
      const char* state = block->unfinished_streams > 0 ? "active_pending_free" : "active_allocated";
      snapshot.segments.back().blocks.push_back({block->address, block->size,
                                                 block->free ? 0 : block->requested,
                                                 block->free ? "inactive" : state, block->context});
    }
  }
  return snapshot;
}

}  // namespace anypu::runtime
