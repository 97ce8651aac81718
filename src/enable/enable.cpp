#include "enable/enable.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <unistd.h>

#include <ATen/Context.h>

#include "anypu/npu.h"
#include "cuda_driver/devices.h"
#include "distributed/registration.h"
#include "npu/aten/registration.h"
#include "npu/device/autograd_threads.h"
#include "npu/device/hf32.h"
#include "npu/device/registration.h"
#include "npu/device/start_checks.h"
#include "npu/dry/accounting.h"
#include "npu/errors.h"
#include "npu/executors/choice.h"
#include "npu/faults/faults.h"
#include "npu/graph/graph.h"
#include "npu/handles.h"
#include "npu/launch/observer.h"
#include "npu/planner/registration.h"
#include "npu/profiler/profiler.h"
#include "npu/rules/enforced_rules.h"
#include "npu/rules/observer.h"
#include "torch_compat/attention.h"
#include "torch_compat/autograd_fallback.h"
#include "torch_compat/device_allocator.h"
#include "vendor_ops/framework/dtypes.h"
#include "vendor_ops/framework/registry.h"

namespace anypu::npu {
namespace {

std::atomic<bool> enabled{false};

// By a real use, not by asking for the device count.
bool cuda_has_started() {
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  if (!hooks.isBuilt()) return false;
  if (auto* allocator = torch_compat::device_allocator(c10::kCUDA)) return allocator->initialized();
  if (!cuda_driver::is_started()) return false;
  for (const c10::DeviceIndex index : c10::irange(hooks.deviceCount())) {
    if (hooks.hasPrimaryContext(index)) return true;
  }
  return false;
}

void check_accelerator_is_free() {
  TORCH_CHECK(!c10::is_privateuse1_backend_registered() && !at::isPrivateUse1HooksRegistered(),
              "npu cannot be switched on: PyTorch has room for one out-of-tree back end, and '",
              c10::get_privateuse1_backend(), "' has taken it.", pta_error(ErrorCode::kNotSupported));
  TORCH_CHECK(!cuda_has_started(),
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
  // Only a handler that is told the status can keep the program's own, and only ending at once can change it.
  on_exit(
      [](int status, void* /*unused*/) {
        finish();
        if (status != 0 || !runtime::Runtime::ended_with_unseen_failure()) return;
        std::fflush(nullptr);
        std::_Exit(EXIT_FAILURE);
      },
      nullptr);
}

void finish_start() {
  if (is_dry_run()) open_accounts();
  check_start();
}

int bits_of_dtype(int64_t code) {
  const vendor_ops::Dtype* dtype = vendor_ops::find_dtype(code);
  TORCH_CHECK(dtype != nullptr && dtype->bits > 0, "There is no dtype with the code ", code);
  return dtype->bits;
}

// All that switching on does, in order. Whatever can refuse has done so before the first step.
constexpr auto kSteps = std::to_array<void (*)()>({
    [] { executor().install(); },
    apply_hf32,

    register_guard,
    register_hooks,
    register_allocator,
    register_pinned_allocator,
    register_format_metadata,
    register_portable_module,
    register_accelerator_graph,

    // A fault changes the work that the other two then see.
    observe_faults,
    observe_races,
    register_profiler,

    torch_compat::add_autograd_fallback,
    torch_compat::add_attention_meta_kernel,
    register_storage_ops,
    [] { register_format_ops(bits_of_dtype); },
    register_copies,
    register_accelerator_ops,
    register_scaled_products,
    register_card_forms,
    register_rnn_cells,
    register_sync_batch_norm,
    register_autocast,
    register_sparse_tensors,
    register_quantized_tensors,
    register_enforced_rules,
    vendor_ops::register_operators,
    // These two look at what has been registered so far.
    claim_remaining_operators,
    observe_operators,

    distributed::register_npu_backends,
    distributed::register_ddp_timer,
    distributed::register_symmetric_allocator,

    // After all the others, because the name is what makes it the accelerator.
    [] { c10::register_privateuse1_backend("npu"); },
    finish_work_at_exit,
});

}  // namespace

void enable_with(const runtime::OptionValues& given) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (enabled) return check_agrees_with_current_settings(given);

  const runtime::Settings settings = runtime::read_settings(given);
  check_accelerator_is_free();
  chosen_executor = choose_executor(settings).release();
  runtime::Runtime::configure(settings, {[](runtime::HostMemory& memory) { return executor().start(memory); },
                                         ensure_autograd_threads, finish_start});
  for (const auto step : kSteps) step();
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
  if (options.fail_on) given["fail-on"] = *options.fail_on;
  if (options.baseline) given["baseline"] = *options.baseline;
  if (options.dry_run) given["dry-run"] = *options.dry_run ? "1" : "0";
  enable_with(given);
}

bool is_enabled() { return enabled; }

}  // namespace anypu::npu
