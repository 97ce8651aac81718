#pragma once

#include <atomic>

#include "npu/launch/launch.h"

namespace anypu::npu {

// Sees every launch, recorded ones too, on the calling thread and before its work is queued.
class LaunchObserver {
 public:
  virtual ~LaunchObserver() = default;
  // Returns the work, or what should run in its place. Throwing refuses the launch.
  virtual std::unique_ptr<Work> observe(const runtime::Stream& stream, const Launch& launch,
                                        std::unique_ptr<Work> work) = 0;

  // Observers see a launch in the order in which they were added, which happens when the device is switched
  // on.
  void add();
  // One that is not active costs launches nothing. It starts so. Thread-safe.
  void set_active(bool active);

  static bool any_active() { return active_count_.load(std::memory_order_relaxed) > 0; }
  static std::unique_ptr<Work> show_to_all(const runtime::Stream& stream, const Launch& launch,
                                           std::unique_ptr<Work> work);

 private:
  static std::atomic<int> active_count_;
  std::atomic<bool> active_{false};
};

// Adds the observer that shows launches to the sanitizer, if that is on.
void observe_races();

}  // namespace anypu::npu
