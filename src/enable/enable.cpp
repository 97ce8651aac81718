#include "enable/enable.h"

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <unistd.h>
#include <vector>

#include <ATen/Context.h>

#include "anypu/npu.h"
#include "npu/device/autograd_threads.h"
#include "npu/errors.h"
#include "npu/executors/cuda/executor.h"
#include "npu/executors/cuda/gpus.h"
#include "npu/handles.h"
#include "npu/planner/registration.h"
#include "npu/rules/observer.h"

namespace anypu::npu {
namespace {

std::atomic<bool> enabled{false};

auto& enable_functions() {
  static std::vector<void (*)()> functions;
  return functions;
}

void check_accelerator_is_free() {
  TORCH_CHECK(!c10::is_privateuse1_backend_registered() && !at::isPrivateUse1HooksRegistered(),
              "npu cannot be switched on: PyTorch has room for one out-of-tree back end, and '",
              c10::get_privateuse1_backend(), "' has taken it.", pta_error(ErrorCode::kNotSupported));
  // CUDA's allocator is initialized by the first real use, not by asking for the device count.
  const bool cuda_started =
      at::detail::getCUDAHooks().isBuilt() && c10::getDeviceAllocator(c10::kCUDA)->initialized();
  TORCH_CHECK(!cuda_started,
              "npu cannot be switched on after CUDA has started, since a process has one accelerator.",
              pta_error(ErrorCode::kNotSupported));
}

void check_agrees_with_current_settings(const runtime::OptionValues& given) {
  runtime::read_settings(given);
  for (const runtime::Option& option : runtime::options()) {
    const auto value = given.find(std::string(option.name));
    if (value == given.end()) continue;
    runtime::Settings changed = runtime::Runtime::settings();
    option.read(value->second, changed);
    TORCH_CHECK(changed == runtime::Runtime::settings(),
                "npu is already switched on with another value for '", option.name,
                "', and its options cannot change.", pta_error(ErrorCode::kNotSupported));
  }
}

void finish_work_at_exit() {
  // Only once, since by the second time CUDA may have shut down.
  static const auto finish = [] {
    static std::atomic_flag finished;
    if (!finished.test_and_set()) runtime::Runtime::prepare_exit(/*finish_work=*/true);
  };
  // The main thread's thread-locals go before every static, even those that kernels create later.
  struct Finisher {
    ~Finisher() { finish(); }
  };
  if (gettid() == getpid()) {
    thread_local const Finisher finisher;
  }
  std::atexit(finish);
}

}  // namespace

OnEnable::OnEnable(void (*function)()) { enable_functions().push_back(function); }

void enable_with(const runtime::OptionValues& given) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (enabled) return check_agrees_with_current_settings(given);

  const runtime::Settings settings = runtime::read_settings(given);
  check_accelerator_is_free();
  if (settings.on_gpu) {
    gpu::check_available();
  } else {
    // Helpers look for CUDA before they look for an NPU.
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
  }
  runtime::Runtime::configure(settings,
                              {settings.on_gpu ? gpu::make_executor : nullptr, ensure_autograd_threads});
  for (const auto function : enable_functions()) function();
  claim_remaining_operators();
  observe_operators();
  // Last, because the name is what makes it the accelerator.
  c10::register_privateuse1_backend("npu");
  finish_work_at_exit();
  enabled = true;
}

void enable(const Options& options) {
  runtime::OptionValues given;
  if (options.devices) given["devices"] = std::to_string(*options.devices);
  if (options.memory) given["memory"] = *options.memory;
  if (options.chip) given["chip"] = *options.chip;
  if (options.sanitize) given["sanitize"] = *options.sanitize ? "1" : "0";
  if (options.shuffle) given["shuffle"] = std::to_string(*options.shuffle);
  if (options.strict) given["strict"] = *options.strict ? "1" : "0";
  if (options.allow) given["allow"] = *options.allow;
  if (options.report) given["report"] = *options.report;
  if (options.on) given["on"] = *options.on;
  enable_with(given);
}

bool is_enabled() { return enabled; }

}  // namespace anypu::npu
