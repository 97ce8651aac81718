#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "runtime/memory/allocator_options.h"
#include "runtime/memory/memory_stats.h"
#include "runtime/streams/capture.h"
#include "runtime/streams/task.h"

namespace anypu::runtime {

class CachingAllocator;
class BlockPool;
struct Block;

PoolId new_pool_id();

constexpr size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

// Note [Expandable segments]: such a segment is a long range of addresses, whose pages get memory when a
// block needs them, and lose it when they are wholly free and the cache is emptied. Its list of blocks covers
// the gaps too. Queued work may still touch a free page, so one that is to go is first kLeaving, which
// nothing can take or extend into, and becomes kNone only after the device has been waited for.
enum class Backing : uint8_t { kMapped, kLeaving, kNone };

// Orders free blocks for a best fit within one stream.
struct BestFit {
  bool operator()(const Block* a, const Block* b) const;
};
using FreeBlocks = std::set<Block*, BestFit>;

// A piece of a segment. The pieces of one segment form a list in address order.
struct Block {
  char* address = nullptr;
  size_t size = 0;
  size_t requested = 0;
  // Changes each time that the block is handed out.
  AllocationId allocation;
  // Only this stream may reuse the block without waiting.
  const Stream* stream = nullptr;
  CachingAllocator* owner = nullptr;
  BlockPool* pool = nullptr;
  bool small = false;
  // Only a mapped block is ever free.
  bool free = true;
  bool oversize = false;
  Backing backing = Backing::kMapped;
  // Of its expandable segment, or 0.
  size_t page_size = 0;
  // How many requests its pool had seen when it became free.
  uint64_t free_since = 0;
  Block* previous = nullptr;
  Block* next = nullptr;
  // Streams named by record_stream, then how many of them have yet to pass the point of the free.
  std::vector<const Stream*> other_streams;
  size_t unfinished_streams = 0;
  // In a dry run no work touches it, so its free waits for no stream.
  bool is_untouched = false;
  // The vendor's storage format, or -1 for the default.
  int format = -1;
  // Who allocated it, while history is recorded.
  std::shared_ptr<void> context;
  // Its place among the free blocks, or while in use the node for that, kept to save an allocation.
  FreeBlocks::iterator position;
  FreeBlocks::node_type node;

  bool is_split() const { return previous != nullptr || next != nullptr; }
};

// Splits segments into blocks and merges them again, keeping the inactive_split statistics. Not thread-safe.
class BlockPool {
 public:
  BlockPool(bool small, PoolId id, MemoryStats& stats) : small_(small), id_(id), stats_(stats) {}
  BlockPool(const BlockPool&) = delete;
  ~BlockPool();

  PoolId id() const { return id_; }
  bool is_small() const { return small_; }
  // Returns its first block, which stays its first for as long as the segment lasts. With a page size the
  // segment is expandable, and has no memory yet.
  Block* add_segment(char* address, size_t size, const Stream* stream, size_t page_size = 0);
  // The free block of the stream that fits best. Null if there is none.
  Block* find(size_t size, const Stream* stream, const AllocatorOptions& options);
  // Hands out a part of a free block, of at least that size.
  Block* take(Block* block, size_t size, const AllocatorOptions& options);
  void give_back(Block* block);
  // By stream, and then by size.
  std::vector<Block*> free_blocks() const { return {free_.begin(), free_.end()}; }
  uint64_t age_of(const Block& free_block) const { return requests_ - free_block.free_since; }
  // Forgets the segment that is this one block, which is free or a gap.
  void remove_segment(Block* whole);
  bool empty() const { return segments_ == 0; }

  // See Note [Expandable segments].
  // The first of a row of free blocks and gaps that is long enough. Null if there is none.
  Block* find_room(size_t size, const Stream* stream) const;
  // Makes the gap's first bytes free, and returns the free block that they have become part of.
  Block* mark_mapped(Block* gap, size_t bytes);
  // Returns the whole pages of a free block as a leaving one. Null if there are none.
  Block* mark_leaving(Block* block, const char* segment);
  // Returns the gap that it has become part of.
  Block* mark_unmapped(Block* leaving);

  // Whether its blocks are handed out whole.
  bool never_splits = false;
  // Whether its segments can lose their memory and keep their addresses.
  bool can_sleep = false;

 private:
  Block* new_block();
  void insert(Block* block);
  void remove(Block* block);
  // Cuts the block to that size, and returns the rest, which is neither free nor in use.
  Block* split_off(Block* block, size_t size);
  // Makes `block` absorb the one after it.
  void absorb_next(Block* block);
  FreeBlocks::iterator choose_expandable(FreeBlocks::iterator smallest, bool is_on) const;
  Block* align(Block* block, size_t size, size_t alignment);

  const bool small_;
  const PoolId id_;
  MemoryStats& stats_;
  size_t segments_ = 0;
  uint64_t requests_ = 0;
  FreeBlocks free_;
  // By stream and address.
  std::map<std::pair<const Stream*, const char*>, Block*> gaps_;
  std::vector<std::unique_ptr<Block>> spare_;
};

}  // namespace anypu::runtime
