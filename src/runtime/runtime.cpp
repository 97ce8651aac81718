#include "runtime/runtime.h"

#include <cstdio>
#include <cstdlib>
#include <pthread.h>

#include "base/error.h"
#include "runtime/card_start.h"
#include "runtime/dry/ledger.h"
#include "runtime/dry/progress.h"
#include "runtime/host_executor.h"
#include "runtime/report/call_counts.h"
#include "runtime/report/report.h"
#include "runtime/report/report_file.h"
#include "runtime/settings/source_place.h"
#include "runtime/shuffle/shuffled_executor.h"

namespace anypu::runtime {
namespace {

// How long an exit that drops queued work waits for the tasks that are already running.
constexpr std::chrono::seconds kAbandonPatience{10};

Runtime::Hooks start_hooks{};
std::atomic<Runtime*> running{nullptr};
// The same, once the start has finished.
std::atomic<Runtime*> ready{nullptr};
std::atomic<int> device_count_at_start{0};
std::atomic<bool> forked_after_start{false};
std::atomic<bool> exiting{false};
std::atomic<bool> configured{false};
std::atomic<bool> unseen_failure{false};
std::atomic<const std::string*> excusing_words{nullptr};

struct Choice {
  int device = 0;
  std::array<uint8_t, kMaxDevices> streams{};
};
constinit thread_local Choice choice;

}  // namespace

void Runtime::configure(const Settings& settings, Hooks hooks) {
  configured_settings = settings;
  start_hooks = hooks;
  configured = true;
  set_device_for_errors([] { return started() ? current_device() : -1; });
  // An earlier run's report must not pass for this one's, even if the device is never used.
  update_report_files(settings.reports);
  // Fixed now, before the program can change its folder.
  project_root();
  // The counts also tell a wait in each step from others.
  if (!settings.reports.empty() || settings.fail_on.contains(Level::kSlow)) CallCounts::want();
}

bool Runtime::is_configured() { return configured; }

Settings& Runtime::configured_settings = *new Settings();

Runtime::Runtime()
    : executor_(start_hooks.make_executor != nullptr ? start_hooks.make_executor(host_memory_)
                                                     : std::make_unique<HostExecutor>(host_memory_)) {
  if (settings().dry_run) host_memory_.expect_little_use();
  if (const auto seed = settings().shuffle_seed)
    executor_ = std::make_unique<ShuffledExecutor>(std::move(executor_), *seed);
  if (settings().sanitize)
    sanitizer_ = std::make_unique<Sanitizer>([this](const Race& race) { return note_race(race); });
  const AllocatorOptions& options = start_card("an earlier use of the device").allocator.options;
  pinned_allocator_.set_options(options);
  device_count_at_start = device_count();
  for (int index = 0; index < device_count_at_start; ++index) {
    devices_.push_back(std::make_unique<Device>(index, *executor_, settings(), sanitizer_.get(), options));
  }
  CallCounts::of_process().follow_environment();
  if (settings().dry_run) follow_dry_run(settings());
  if (settings().reports.empty()) return;
  report_ =
      std::make_unique<Report>(settings(), [] { return Ledger::of_process().to_json(!settings().memory); });
  std::thread([this] { keep_report_current(); }).detach();
}

bool Runtime::note_race(const Race& race) {
  const Finding finding{.rule = Rule::kRace,
                        .operation = race.operation,
                        .site = race.site,
                        .detail = race.what(),
                        .instead = race.fix()};
  const Exemption exemption = settings().exemption(finding);
  if (report_) report_->add(finding, exemption);
  if (exemption != Exemption::kNone) return true;
  const std::lock_guard lock(races_mutex_);
  races_ = {races_.first + 1, race.what()};
  return false;
}

std::pair<int64_t, std::string> Runtime::races() {
  const std::lock_guard lock(races_mutex_);
  return races_;
}

void Runtime::sample_memory() {
  for (size_t index = 0; index < devices_.size(); ++index) {
    const auto [allocated, reserved] = devices_[index]->allocator().take_recent_peaks();
    report_->add_memory_sample(static_cast<int>(index), allocated, reserved);
  }
}

// A process that is killed cannot write its report at exit.
void Runtime::keep_report_current() {
  for (uint64_t tick = 0; !exiting; ++tick) {
    sample_memory();
    if (tick % 50 == 0) report_->save_if_affordable();
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

Runtime& Runtime::get() {
  if (in_bad_fork()) {
    throw std::runtime_error(
        "Cannot re-initialize NPU in forked subprocess: its parent had started the device. Use "
        "multiprocessing's 'spawn' start method." +
        error_line(ErrorModule::kPta, ErrorCode::kInternal));
  }
  if (Runtime* const started = ready.load(std::memory_order_acquire)) return *started;
  static Runtime* const runtime = [] {
    running = new Runtime();
    pthread_atfork(nullptr, nullptr, [] { forked_after_start = true; });
    if (start_hooks.on_start != nullptr) start_hooks.on_start();
    return running.load();
  }();
  if (ready.exchange(runtime) == nullptr && start_hooks.after_start != nullptr) start_hooks.after_start();
  return *runtime;
}

bool Runtime::started() { return running.load() != nullptr && !in_bad_fork(); }

bool Runtime::in_bad_fork() { return forked_after_start.load(std::memory_order_relaxed); }

int Runtime::device_count() {
  if (running.load() != nullptr) return device_count_at_start;
  return count_visible_devices(std::getenv("ASCEND_RT_VISIBLE_DEVICES"), settings().devices);
}

bool Runtime::operators_block() { return settings().blocking || exiting.load(std::memory_order_relaxed); }

bool Runtime::ended_with_unseen_failure() { return unseen_failure && !in_bad_fork(); }

void Runtime::fail_at_exit() { unseen_failure = true; }

void Runtime::excuse_failures_with(const std::string& words) { excusing_words = new std::string(words); }

void Runtime::drain() {
  if (!started()) return;
  for (const auto& device : get().devices_) device->drain();
}

void Runtime::prepare_exit(bool finish_work) {
  const bool first_call = !exiting.exchange(true);
  if (!started()) return;
  Runtime& runtime = get();
  CallCounts::of_process().settle();
  if (first_call && finish_work) Ledger::of_process().note_finished();
  if (first_call && runtime.report_) {
    runtime.sample_memory();
    runtime.report_->save();
    std::fprintf(stderr, "%s\n", runtime.report_->summary().c_str());
  }
  if (first_call && settings().dry_run) end_dry_run(settings());
  runtime.finish_work_or_drop_it(finish_work);
}

void Runtime::finish_work_or_drop_it(bool finish_work) {
  if (!finish_work) {
    abandon_work();
    // Shuffled work does not run unless somebody waits for it.
    if (settings().shuffle_seed) return;
    const auto deadline = std::chrono::steady_clock::now() + kAbandonPatience;
    // A dropped task may need the interpreter's lock to let go of what it holds.
    wait_interruptibly([&] {
      if (std::ranges::all_of(devices_, &Device::idle)) return true;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      return std::chrono::steady_clock::now() > deadline;
    });
    return;
  }
  if (work_abandoned()) return;
  drain();
  for (const auto& device : devices_) {
    for (int id = 0; id < device->stream_count(); ++id) {
      try {
        if (device->stream(id).queue().used() && device->stream(id).capture() == nullptr)
          device->stream(id).synchronize();
      } catch (const std::exception& failure) {
        const std::string* words = excusing_words;
        if (words != nullptr && std::string_view(failure.what()).find(*words) != std::string_view::npos)
          continue;
        unseen_failure = true;
        std::fprintf(stderr, "anypu: the program ended without seeing this error: %s\n", failure.what());
      }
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

int current_device() noexcept { return choice.device; }

void set_current_device(int device) noexcept { choice.device = device; }

int current_stream_id(int device) noexcept { return choice.streams[device]; }

void set_current_stream_id(int device, int id) noexcept { choice.streams[device] = static_cast<uint8_t>(id); }

const Stream& current_stream(int device) {
  const Device& card = Runtime::get().device(device);
  return card.stream(current_stream_id(device));
}

}  // namespace anypu::runtime
