#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "collectives/types.h"

namespace anypu::collectives {

// Lets threads of any process sleep until a condition in shared memory may have changed. Zero bytes are
// a valid state. No wake-up is lost provided that the condition is written and read with seq_cst atomics.
class alignas(64) Doorbell {
 public:
  bool has_sleepers() const { return sleepers_.load() != 0; }

  // Call after changing the condition. Costs one load when nobody sleeps.
  void ring() {
    if (has_sleepers()) wake();
  }

  // Sleeps until a ring or for `limit`, unless `ready` holds. Returns whether it holds.
  bool sleep(const std::function<bool()>& ready, Timeout limit);

 private:
  void wake();

  std::atomic<uint32_t> rings_;
  std::atomic<uint32_t> sleepers_;
};

}  // namespace anypu::collectives
