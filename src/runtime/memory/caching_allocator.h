#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "runtime/memory/allocator_options.h"
#include "runtime/memory/block_pool.h"
#include "runtime/memory/memory_snapshot.h"
#include "runtime/streams/stream.h"

namespace anypu::runtime {

class Sanitizer;

// One device's memory, with the vendor's size classes. Thread-safe.
//
// Stream order: a freed block goes back at once to the stream that allocated it, although queued work may
// still use it, because whatever uses it next is queued later. Other streams must be named by record_stream.
class CachingAllocator {
 public:
  struct Config {
    int device;
    uint64_t capacity;
    uint64_t padding;
    // Waits for all of the device's streams. Never called with the allocator's mutex held.
    std::function<void()> drain_device;
    // Told of frees. Allocations reach it from the caller, who knows the source line.
    Sanitizer* sanitizer;
  };

  CachingAllocator(Executor& executor, Config config) : executor_(executor), config_(std::move(config)) {}
  ~CachingAllocator();

  // Waits for the device only when memory is short. Throws OutOfMemory once the cache has been released.
  Block* allocate(size_t bytes, const Stream& stream, PoolId pool = {});
  // Never waits.
  void free(Block* block);

  // After its free, the block stays out of use until the stream has finished the work that it had by then.
  void record_stream(Block* block, const Stream& stream);
  void erase_stream(Block* block, const Stream& stream);

  // Waits for the device and returns unused segments to the executor.
  void empty_cache();
  bool owns(const void* address) const;
  // How many segments have gone back. While this stays the same, every address that was mapped still is.
  int64_t segments_returned() const { return segments_returned_; }
  // Those that are handed out, in ascending order.
  std::vector<AllocationId> live_allocations() const;

  // While a private pool is retained, empty_cache leaves its segments alone, since a graph still points into
  // them.
  void retain_pool(PoolId pool);
  void release_pool(PoolId pool);

  void set_options(const AllocatorOptions& options);
  AllocatorOptions options() const;
  // Keeps that many of the latest steps, and none with 0. `context`, if given, says who allocates.
  void record_history(size_t most_steps, std::shared_ptr<void> (*context)());
  MemorySnapshot snapshot() const;

  // Limits the reserved memory to a share of the capacity.
  void set_fraction(double fraction);
  double fraction() const;
  uint64_t capacity() const { return config_.capacity; }
  uint64_t unreserved_bytes() const;

  MemoryStats stats() const;
  // The most bytes that were allocated, and reserved, since the last call.
  std::pair<int64_t, int64_t> take_recent_peaks();
  void reset_peak_stats();
  void reset_accumulated_stats();

 private:
  struct Pools {
    Pools(PoolId id, MemoryStats& stats) : small(true, id, stats), large(false, id, stats) {}
    BlockPool small;
    BlockPool large;
    int users = 0;
  };
  struct Segment {
    size_t size;
    const Block* first;
    bool oversize;
  };

  Block* try_allocate(size_t bytes, const Stream& stream, PoolId pool, const std::shared_ptr<void>& context);
  bool add_segment(size_t size, BlockPool& pool, const Stream& stream);
  void remove_free_segments(BlockPool& pool, std::vector<std::pair<char*, size_t>>& removed);
  void note(const char* action, const Block& block, size_t size);

  void reclaim_finished_blocks();
  void reclaim(Block* block);
  uint64_t allowed_bytes() const;
  std::string describe_exhaustion(size_t bytes) const;
  size_t rounded_size(size_t bytes) const;
  Pools& pools(PoolId id) { return pools_.try_emplace(id, id, stats_).first->second; }

  Executor& executor_;
  const Config config_;
  mutable std::mutex mutex_;
  uint64_t allocations_made_ = 0;
  std::atomic<int64_t> segments_returned_{0};
  double fraction_ = 1;
  std::pair<int64_t, int64_t> recent_peaks_;
  MemoryStats stats_;
  AllocatorOptions options_;
  std::map<PoolId, Pools> pools_;
  std::map<const void*, Segment> segments_;
  size_t most_steps_ = 0;
  std::atomic<std::shared_ptr<void> (*)()> gather_context_{nullptr};
  std::deque<MemorySnapshot::Step> history_;
  // Freed blocks that each stream still has to pass, in its order.
  std::map<const Stream*, std::deque<std::pair<std::shared_ptr<Fence>, Block*>>> awaited_;
  // Out of the pools, but still mapped because queued work may touch them.
  std::vector<std::pair<char*, size_t>> retired_;
};

}  // namespace anypu::runtime
