#include "runtime/runtime.h"

#include <cstdio>
#include <cstdlib>
#include <pthread.h>

#include "runtime/error.h"
#include "runtime/host_executor.h"

namespace anypu::runtime {
namespace {

// How long an exit that drops queued work waits for the tasks that are already running.
constexpr std::chrono::seconds kAbandonPatience{10};

Settings configured_settings;
void (*start_callback)() = nullptr;
std::atomic<Runtime*> running{nullptr};
std::atomic<int> device_count_at_start{0};
std::atomic<bool> forked_after_start{false};
std::atomic<bool> exiting{false};

struct Selection {
  int device = 0;
  std::array<uint8_t, kMaxDevices> streams{};
};
constinit thread_local Selection selection;

}  // namespace

void Runtime::configure(const Settings& settings, void (*on_start)()) {
  configured_settings = settings;
  start_callback = on_start;
}

const Settings& Runtime::settings() { return configured_settings; }

Runtime::Runtime() : executor_(std::make_unique<HostExecutor>(host_memory_)) {
  device_count_at_start = device_count();
  for (int index = 0; index < device_count_at_start; ++index) {
    devices_.push_back(std::make_unique<Device>(index, *executor_, settings()));
  }
}

Runtime& Runtime::get() {
  if (in_bad_fork()) {
    throw std::runtime_error(
        "The npu device cannot be used in a forked child of a process that had started it. Use "
        "multiprocessing's 'spawn' start method." +
        error_line(ErrorModule::kPta, ErrorCode::kInternal));
  }
  static Runtime* const runtime = [] {
    running = new Runtime();
    pthread_atfork(nullptr, nullptr, [] { forked_after_start = true; });
    if (start_callback != nullptr) start_callback();
    return running.load();
  }();
  return *runtime;
}

bool Runtime::started() { return running.load() != nullptr && !in_bad_fork(); }

bool Runtime::in_bad_fork() { return forked_after_start.load(std::memory_order_relaxed); }

int Runtime::device_count() {
  if (running.load() != nullptr) return device_count_at_start;
  return count_visible_devices(std::getenv("ASCEND_RT_VISIBLE_DEVICES"), settings().devices);
}

bool Runtime::operators_block() { return settings().blocking || exiting.load(std::memory_order_relaxed); }

void Runtime::prepare_exit(bool finish_work) {
  exiting = true;
  if (!started()) return;
  const auto& devices = get().devices_;
  if (!finish_work) {
    abandon_work();
    const auto deadline = std::chrono::steady_clock::now() + kAbandonPatience;
    while (!std::ranges::all_of(devices, &Device::idle) && std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return;
  }
  if (work_abandoned()) return;
  for (const auto& device : devices) device->drain();
  for (const auto& device : devices) {
    try {
      device->synchronize();
    } catch (const std::runtime_error& failure) {
      std::fprintf(stderr, "anypu: the program ended without seeing this error: %s\n", failure.what());
    }
  }
}

Device& Runtime::device(int index) {
  if (static_cast<size_t>(index) >= devices_.size()) check_device_index(index);
  return *devices_[index];
}

void check_device_index(int index) {
  const int count = Runtime::device_count();
  if (index >= 0 && index < count) return;
  const bool hidden = count < Runtime::settings().devices;
  throw std::runtime_error(
      "There is no device npu:" + std::to_string(index) + "; the device count is " + std::to_string(count) +
      (hidden ? ", limited by ASCEND_RT_VISIBLE_DEVICES." : ". Ask for more with --devices.") +
      error_line(ErrorModule::kPta, ErrorCode::kValue));
}

int current_device() noexcept { return selection.device; }

void set_current_device(int device) noexcept { selection.device = device; }

int current_stream_id(int device) noexcept { return selection.streams[device]; }

void set_current_stream_id(int device, int id) noexcept {
  selection.streams[device] = static_cast<uint8_t>(id);
}

const Stream& current_stream(int device) {
  const Device& card = Runtime::get().device(device);
  return card.stream(current_stream_id(device));
}

}  // namespace anypu::runtime
