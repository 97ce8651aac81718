#pragma once

#include "runtime/memory/host_memory.h"
#include "runtime/streams/executor.h"
#include "runtime/streams/host_queue.h"

namespace anypu::runtime {

// Runs the device on this machine's cores and memory.
class HostExecutor final : public Executor {
 public:
  explicit HostExecutor(HostMemory& memory) : memory_(memory) {}

  std::unique_ptr<Queue> make_queue(int /*device*/, int priority) override {
    return std::make_unique<HostQueue>(priority);
  }
  void* map_segment(int /*device*/, size_t bytes) override { return memory_.map(bytes, /*inherited=*/false); }
  void unmap_segment(void* address, size_t /*bytes*/) override { memory_.unmap(address); }

 private:
  HostMemory& memory_;
};

}  // namespace anypu::runtime
