#pragma once

#include <memory>
#include <vector>

#include "runtime/device.h"
#include "runtime/memory/pinned_allocator.h"
#include "runtime/sanitizer/sanitizer.h"
#include "runtime/settings/settings.h"

namespace anypu::runtime {

class Report;

// The process's devices. It starts on first use and is never destroyed, because the order in which libraries
// destroy their statics is not ours to choose. Thread-safe.
class Runtime {
 public:
  // What the layer with PyTorch contributes to the start. Any may be null.
  struct Hooks {
    // In the place of the host's.
    std::unique_ptr<Executor> (*make_executor)(HostMemory& memory);
    void (*on_start)();
    // Once, when the runtime can be used. What it throws goes to the first user.
    void (*after_start)();
  };

  // Called once, before anything else here.
  static void configure(const Settings& settings, Hooks hooks = {});
  static bool is_configured();
  static const Settings& settings() { return configured_settings; }

  // Starts it if need be. Throws in a child that was forked after the start.
  static Runtime& get();
  static bool started();
  static bool in_bad_fork();
  // Starts nothing. Until the start it follows changes of ASCEND_RT_VISIBLE_DEVICES.
  static int device_count();

  // Finishes the queued work, or drops it, and prints failures that no synchronization raised.
  // Afterwards operators block, so that none is running when the process's statics go.
  static void prepare_exit(bool finish_work);
  static bool operators_block();
  // Whether that printed any, so that the process must not end with success.
  static bool ended_with_unseen_failure();
  // For a failure that was raised where the program could not see it.
  static void fail_at_exit();
  // From now on, a failure that no synchronization raises is none if it has these words.
  static void excuse_failures_with(const std::string& words);
  // Waits for every device's work, as Stream::drain does. Starts nothing.
  static void drain();

  // Throws for an index that is not a visible device.
  Device& device(int index);
  PinnedAllocator& pinned_allocator() { return pinned_allocator_; }
  // Each is null unless it was asked for.
  static Sanitizer* sanitizer() { return settings().sanitize ? get().sanitizer_.get() : nullptr; }
  Report* report() { return report_.get(); }
  // How many races have been raised, and the text of the latest.
  std::pair<int64_t, std::string> races();

 private:
  Runtime();
  // Returns whether it may pass.
  bool note_race(const Race& race);
  void sample_memory();
  void keep_report_current();
  void finish_work_or_drop_it(bool finish_work);

  // Leaked, since the report's thread may outlive the statics.
  static Settings& configured_settings;

  std::mutex races_mutex_;
  std::pair<int64_t, std::string> races_;
  std::unique_ptr<Report> report_;
  std::unique_ptr<Sanitizer> sanitizer_;
  HostMemory host_memory_;
  std::unique_ptr<Executor> executor_;
  PinnedAllocator pinned_allocator_{host_memory_};
  std::vector<std::unique_ptr<Device>> devices_;
};

// Throws unless the index is a visible device. Starts nothing.
void check_device_index(int index);

// The current device and each device's current stream belong to the calling thread. These neither check their
// arguments nor start the runtime, since guards call them from destructors.
int current_device() noexcept;
void set_current_device(int device) noexcept;
int current_stream_id(int device) noexcept;
void set_current_stream_id(int device, int id) noexcept;

const Stream& current_stream(int device);

}  // namespace anypu::runtime
