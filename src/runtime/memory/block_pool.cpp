#include "runtime/memory/block_pool.h"

#include <atomic>
#include <tuple>

namespace anypu::runtime {

bool BestFit::operator()(const Block* a, const Block* b) const {
  return std::tie(a->stream, a->size, a->address) < std::tie(b->stream, b->size, b->address);
}

PoolId new_pool_id() {
  static std::atomic<unsigned long long> issued{0};
  return {0, ++issued};
}

BlockPool::~BlockPool() {
  for (Block* block : free_) spare_.emplace_back(block);
}

Block* BlockPool::add_segment(char* address, size_t size, const Stream* stream) {
  Block* block = new_block();
  block->address = address;
  block->size = size;
  block->stream = stream;
  ++segments_;
  insert(block);
  return block;
}

Block* BlockPool::take(size_t size, const Stream* stream, size_t max_split_size) {
  Block wanted{.size = size, .stream = stream};
  const auto found = free_.lower_bound(&wanted);
  if (found == free_.end() || (*found)->stream != stream) return nullptr;
  Block* block = *found;
  const auto spare = static_cast<int64_t>(block->size - size);
  const bool oversize = block->size >= max_split_size && !small_;
  if (oversize && (size + (2U << 20) < max_split_size || spare >= 20 << 20)) return nullptr;
  const bool was_split = block->is_split();
  remove(block);

  // A remainder that only the small pool's requests would fit is not worth having in the large pool.
  const bool splits = small_ ? spare > 0 : spare > (1 << 20) && !oversize;
  if (splits) {
    Block* rest = new_block();
    rest->address = block->address + size;
    rest->size = spare;
    rest->stream = stream;
    rest->previous = block;
    rest->next = block->next;
    if (block->next != nullptr) block->next->previous = rest;
    block->next = rest;
    block->size = size;
    insert(rest);
  }
  stats_.inactive_split.add(small_, static_cast<int>(splits) - static_cast<int>(was_split));
  stats_.inactive_split_bytes.add(small_, was_split ? -static_cast<int64_t>(block->size)
                                          : splits  ? spare
                                                    : 0);
  return block;
}

void BlockPool::give_back(Block* block) {
  int64_t pieces = 0;
  int64_t bytes = 0;
  for (Block* neighbour : {block->previous, block->next}) {
    if (neighbour == nullptr || !neighbour->free) continue;
    --pieces;
    bytes -= static_cast<int64_t>(neighbour->size);
    remove(neighbour);
    if (neighbour == block->previous) block = neighbour;
    absorb_next(block);
  }
  if (block->is_split()) {
    ++pieces;
    bytes += static_cast<int64_t>(block->size);
  }
  insert(block);
  stats_.inactive_split.add(small_, pieces);
  stats_.inactive_split_bytes.add(small_, bytes);
}

void BlockPool::remove_free_segments(const std::function<void(const Block&)>& removing) {
  for (auto entry = free_.begin(); entry != free_.end();) {
    Block* block = *entry++;
    if (block->is_split()) continue;
    removing(*block);
    --segments_;
    remove(block);
    spare_.emplace_back(block);
  }
  spare_.clear();
}

Block* BlockPool::new_block() {
  if (spare_.empty()) return new Block{.pool = this, .small = small_};
  Block* block = spare_.back().release();
  spare_.pop_back();
  block->previous = block->next = nullptr;
  return block;
}

void BlockPool::insert(Block* block) {
  block->free = true;
  block->position = block->node ? free_.insert(std::move(block->node)).position : free_.insert(block).first;
}

void BlockPool::remove(Block* block) {
  block->free = false;
  block->node = free_.extract(block->position);
}

void BlockPool::absorb_next(Block* block) {
  Block* next = block->next;
  block->size += next->size;
  block->next = next->next;
  if (block->next != nullptr) block->next->previous = block;
  spare_.emplace_back(next);
}

}  // namespace anypu::runtime
