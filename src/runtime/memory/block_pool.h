#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "runtime/memory/memory_stats.h"
#include "runtime/streams/capture.h"
#include "runtime/streams/task.h"

namespace anypu::runtime {

class CachingAllocator;
class BlockPool;
struct Block;

PoolId new_pool_id();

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
  bool free = true;
  bool oversize = false;
  Block* previous = nullptr;
  Block* next = nullptr;
  // Streams named by record_stream, then how many of them have yet to pass the point of the free.
  std::vector<const Stream*> other_streams;
  size_t unfinished_streams = 0;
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
  // Returns its first block, which stays its first for as long as the segment lasts.
  Block* add_segment(char* address, size_t size, const Stream* stream);
  // The smallest free block of the stream that fits, cut to size. Null if there is none.
  Block* take(size_t size, const Stream* stream, size_t max_split_size);
  void give_back(Block* block);
  // Forgets every segment that is wholly free, after showing its one block to `removing`.
  void remove_free_segments(const std::function<void(const Block&)>& removing);
  bool empty() const { return segments_ == 0; }

 private:
  Block* new_block();
  void insert(Block* block);
  void remove(Block* block);
  // Makes `block` absorb the one after it.
  void absorb_next(Block* block);

  const bool small_;
  const PoolId id_;
  MemoryStats& stats_;
  size_t segments_ = 0;
  FreeBlocks free_;
  std::vector<std::unique_ptr<Block>> spare_;
};

}  // namespace anypu::runtime
