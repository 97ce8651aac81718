#pragma once

#include <functional>
#include <mutex>
#include <span>

#include "runtime/sanitizer/freed_memory.h"
#include "runtime/sanitizer/open_waits.h"
#include "runtime/sanitizer/transfer_watch.h"
#include "runtime/streams/executor.h"

namespace anypu::runtime {

// Finds races from the order that the program asked for, never from timing. Thread-safe.
// Whatever finds one tells the listener. Unless that lets it pass, it throws Race without recording the
// offending use.
class Sanitizer final : public OrderObserver {
 public:
  // An allocation forgets its oldest unfinished uses past this many, which can hide a race but never invents
  // one.
  static constexpr size_t kUsesPerAllocation = 1024;

  // Returns whether the race may pass, which must depend only on its operation and site.
  using Listener = std::function<bool(const Race&)>;

  explicit Sanitizer(Listener listener) : listener_(std::move(listener)) {}

  VectorClock mark(const Stream& stream) override;
  void stream_waits(const Stream& stream, const VectorClock& mark) override;
  void host_waited(const VectorClock& mark) override;
  // A wait that is issued before its record, and what that record turns out to come after.
  LaunchStamp open_wait(const Stream& stream);
  void close_wait(const LaunchStamp& wait, const VectorClock& mark);
  // Whether the stream is behind such a wait, so that waiting for it could last for ever.
  bool is_held_up(const Stream& stream);

  // Pinned memory has no stream in its pool. `blank` memory is poisoned before its first use.
  void allocated(const Region& block, Pool pool, const char* site, bool blank);
  void freed(const void* block, std::span<const Stream* const> recorded_streams);
  void cache_emptied(int device);
  // For memory that something other than a launch may fill, which poison would then overwrite.
  void keep_contents(const void* block);
  const char* allocation_site(const Region& region);
  // Tells the listener, and throws it unless it may pass.
  void report(const Race& race) const;

  // Call before the work is submitted. It may itself submit work to the stream.
  void launching(LaunchStamp launch, std::span<const Use> uses);
  void host_uses(const char* operation, const char* site, const Use& use);
  // The download just launched went to `staged`. Its region holds poison until the host has waited for it.
  void hold_back_download(const Stream& stream, const Region& region, std::shared_ptr<char[]> staged);

 private:
  struct Allocation {
    Region block;
    Pool pool;
    const char* site;
    bool blank;
    std::vector<Leftover> inherited;
    std::vector<PastUse> uses;
    std::shared_ptr<Fence> poisoned;
    // No other transfer of the same pinned bytes was pending at the latest launch.
    bool was_quiet = true;

    bool pinned() const { return pool.first == nullptr; }
  };
  // Work that has to precede a launch. It is submitted without the mutex, since submitting can block.
  struct Preparation {
    std::vector<Region> to_poison;
    std::vector<std::shared_ptr<Fence>> to_await;
    std::vector<TransferWatch::Download> to_reveal;
  };

  Allocation* find(const Region& region);
  // Adds the selections that it would have to know to `wanted`.
  void check(Allocation& allocation, const PastUse& use, std::vector<std::shared_ptr<Selection>>& wanted);
  void remember(Allocation& allocation, const PastUse& use, Preparation& preparation);
  void prepare(const Stream& stream, Preparation preparation);
  // Runs it under the mutex, and reports a Race on its way out. Returns whether it ran to its end.
  bool locked(const std::function<void()>& body);

  const Listener listener_;
  std::mutex mutex_;
  Ordering ordering_;
  FreedMemory freed_{ordering_};
  TransferWatch transfers_{ordering_};
  OpenWaits open_waits_{ordering_};
  std::map<const void*, Allocation> allocations_;
};

}  // namespace anypu::runtime
