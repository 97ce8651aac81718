#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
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
    std::function<bool()> is_device_idle;
    // Called with the mutex held, whenever the reserved bytes change.
    std::function<void(uint64_t)> on_reserved;
    // Told of frees. Allocations reach it from the caller, who knows the source line.
    Sanitizer* sanitizer;
  };

  // The memory that an address lies in. A plain segment is one page.
  struct Page {
    char* segment;
    size_t segment_size;
    char* start;
    size_t size;
    // Another each time that memory is mapped there.
    uint64_t serial;
  };

  CachingAllocator(Executor& executor, Config config, const AllocatorOptions& options);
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
  // Whether memory is mapped at all of these addresses.
  bool owns(const void* address, size_t bytes = 1) const;
  // Empty if no memory is mapped there.
  std::optional<Page> page_at(const void* address) const;
  // How often memory has gone back. While this stays the same, every address that was mapped still is.
  int64_t segments_returned() const { return segments_returned_; }
  // Those that are handed out, in ascending order.
  std::vector<AllocationId> live_allocations() const;

  // While a private pool is retained, empty_cache leaves its segments alone, since a graph still points into
  // them.
  void retain_pool(PoolId pool);
  void release_pool(PoolId pool);
  int pool_users(PoolId pool) const;
  // A pool that `lends` serves common requests that would otherwise fail.
  void set_pool_habits(PoolId pool, bool lends, bool never_splits);
  // As empty_cache, for one pool, but it never waits. A busy device's memory is unmapped later.
  void empty_pool(PoolId pool);
  // Empty unless a segment starts there.
  std::optional<PoolId> pool_of_segment(const void* address) const;

  // The pool's later segments can be put to sleep. One that is asleep stays reserved, but has no memory and
  // takes none of the capacity. Putting it to sleep waits for the device, and waking may throw OutOfMemory.
  void let_pool_sleep(PoolId pool);
  void set_asleep(void* segment, bool asleep);
  bool is_asleep(const void* address) const;
  uint64_t bytes_asleep() const { return bytes_asleep_; }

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
  // For a request that has just failed, how much more memory would have served it.
  int64_t bytes_lacking_for(size_t bytes) const;
  // Something else takes this much of the capacity, or with a negative number returns it.
  void take_outside(int64_t bytes) { bytes_outside_ += bytes; }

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
    bool lends = false;
  };
  struct Segment {
    size_t size;
    const Block* first;
    bool oversize;
    size_t page_size;
    // For each page so far, its serial, or 0 without memory.
    std::vector<uint64_t> serials;
  };
  struct Request {
    size_t bytes;
    const Stream& stream;
    PoolId pool;
    std::shared_ptr<void> context;
  };
  // Memory that is out of the pools, but still mapped because queued work may touch it.
  struct Retired {
    std::vector<std::pair<char*, size_t>> segments;
    std::vector<Block*> pages;
  };
  enum class Attempt { kFirst, kLater };

  Block* try_allocate(const Request& request, Attempt attempt);
  Block* allocate_when_short(const Request& request);
  Block* borrow_from_other_pools(const Request& request);
  Block* hand_out(Block* block, size_t size, const Request& request);
  void note(const char* action, const Block& block, size_t size);

  // In segments.cpp. The last two take the mutex, and the others need it.
  // Each of the first three returns a free block of at least that size, or null.
  Block* grow(size_t size, BlockPool& pool, const Stream& stream);
  Block* add_segment(size_t size, BlockPool& pool, const Stream& stream);
  Block* expand(size_t size, BlockPool& pool, const Stream& stream);
  Block* add_expandable_segment(size_t size, BlockPool& pool, const Stream& stream);
  size_t segment_size_for(size_t block_size) const;
  size_t page_size_for(size_t block_size) const;
  void count_mapping(const char* action, const Block& block, int64_t bytes);
  void set_serials(const char* address, size_t bytes, uint64_t serial);
  bool is_collection_due() const;
  void retire(Block* free_block);
  void retire_free_memory(Pools& pools);
  void retire_old_segments();
  void retire_oversize_segments(const Request& request);
  void forget_segment(Block* gap);
  void unmap(const Retired& retired);
  // Waits for the device.
  void unmap_retired();

  // In sleeping_segments.cpp. The first needs the mutex, and the second takes it.
  void* map_for(const BlockPool& pool, size_t bytes);
  void unmap_segment(char* address, size_t bytes);
  uint64_t backed_bytes() const {
    return std::min(stats_.reserved_bytes[0].current - bytes_asleep_ + bytes_outside_, config_.capacity);
  }

  void reclaim_finished_blocks();
  void reclaim(Block* block);
  uint64_t allowed_bytes() const;
  std::string describe_exhaustion(size_t bytes) const;
  size_t rounded_size(size_t bytes) const;
  Pools& pools(PoolId id) { return pools_.try_emplace(id, id, stats_).first->second; }
  BlockPool& pool_for(PoolId id, size_t size) { return size <= kMiB ? pools(id).small : pools(id).large; }

  Executor& executor_;
  const Config config_;
  mutable std::mutex mutex_;
  uint64_t allocations_made_ = 0;
  uint64_t mappings_made_ = 0;
  std::atomic<int64_t> segments_returned_{0};
  double fraction_;
  std::pair<int64_t, int64_t> recent_peaks_;
  MemoryStats stats_;
  AllocatorOptions options_;
  std::map<PoolId, Pools> pools_;
  std::map<const void*, Segment> segments_;
  // For the segments that can sleep.
  std::map<const void*, bool> is_asleep_;
  std::atomic<uint64_t> bytes_asleep_{0};
  std::atomic<int64_t> bytes_outside_{0};
  size_t most_steps_ = 0;
  std::atomic<std::shared_ptr<void> (*)()> gather_context_{nullptr};
  std::deque<MemorySnapshot::Step> history_;
  // Freed blocks that each stream still has to pass, in its order.
  std::map<const Stream*, std::deque<std::pair<std::shared_ptr<Fence>, Block*>>> awaited_;
  Retired retired_;
};

}  // namespace anypu::runtime
