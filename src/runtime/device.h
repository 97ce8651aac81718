#pragma once

#include <array>
#include <atomic>
#include <vector>

#include "runtime/memory/caching_allocator.h"
#include "runtime/sanitizer/sanitizer.h"
#include "runtime/settings/settings.h"
#include "runtime/streams/stream.h"

namespace anypu::runtime {

// One virtual card: its streams and its memory. Thread-safe.
class Device {
 public:
  // As on a card, new streams come round-robin from a pool for each of the two priorities.
  static constexpr int kStreamsPerPriority = 32;
  static constexpr int kStreams = 1 + 2 * kStreamsPerPriority;

  Device(int index, Executor& executor, const Settings& settings, Sanitizer* sanitizer = nullptr);

  // Throws for an id that the device never gave out.
  const Stream& stream(int64_t id) const;
  // Any negative priority is high.
  const Stream& next_stream(int priority);
  CachingAllocator& allocator() { return allocator_; }

  // Waits for every stream, and throws the first failure.
  void synchronize() const;
  // Waits for every stream, leaving failures for the program's own synchronization.
  void drain() const;
  bool idle() const;

 private:
  std::vector<std::unique_ptr<Stream>> streams_;
  std::array<std::atomic<unsigned>, 2> handed_out_{};
  CachingAllocator allocator_;
};

}  // namespace anypu::runtime
