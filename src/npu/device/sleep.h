#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "runtime/memory/block_pool.h"

// What a pluggable allocator does for a serving engine's sleep mode: it learns of a pool's segments, and
// takes their memory away and gives it back at the same addresses. Thread-safe.
namespace anypu::npu {

// It is called without a lock, and may use the device.
struct SegmentOwner {
  std::function<void(int device, size_t bytes, uintptr_t address)> on_made;
  std::function<void(uintptr_t address)> on_returned;
};

void give_pool_to(int device, runtime::PoolId pool, SegmentOwner owner);
// For each new block of such a pool.
void tell_owner_of(const runtime::Block& block);
// For whoever has emptied a cache.
void tell_owners_of_returned_segments();

// Until it wakes, a launch that uses the segment raises.
void set_asleep(int device, uintptr_t address, bool asleep);
void observe_sleep();

// As the toolkit's blocking copy: it waits for no stream. Returns false if a device's side has no memory.
bool copy_raw_bytes(uintptr_t to, uintptr_t from, size_t bytes, bool to_device, bool from_device);

}  // namespace anypu::npu
