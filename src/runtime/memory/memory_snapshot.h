#pragma once

#include <chrono>
#include <deque>
#include <vector>

#include "runtime/memory/block_pool.h"

namespace anypu::runtime {

// Names follow the format of PyTorch's memory viewer.
struct MemorySnapshot {
  struct Piece {
    const char* address;
    size_t size;
    size_t requested;
    const char* state;
    std::shared_ptr<void> context;
  };
  struct Segment {
    const char* address;
    size_t size;
    const Stream* stream;
    bool small;
    PoolId pool;
    // Then it is a row of mapped pages.
    bool expandable;
    std::vector<Piece> blocks;
  };
  struct Step {
    const char* action;
    const char* address;
    size_t size;
    const Stream* stream;
    PoolId pool;
    std::shared_ptr<void> context;
    std::chrono::system_clock::time_point time;
  };

  std::vector<Segment> segments;
  std::deque<Step> history;
};

}  // namespace anypu::runtime
