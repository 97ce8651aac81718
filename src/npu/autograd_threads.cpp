#include "npu/autograd_threads.h"

#include <torch/csrc/autograd/engine.h>

#include "runtime/runtime.h"

namespace anypu::npu {
namespace {

// Names the engine's protected members; there is no public way to add threads.
struct EngineAccess : torch::autograd::Engine {
  static constexpr auto kQueues = &EngineAccess::device_ready_queues_;
  static constexpr auto kPool = &EngineAccess::thread_pool_shared_;
  static constexpr auto kStartThreads = &EngineAccess::start_device_threads;
};

}  // namespace

void ensure_autograd_threads() {
  auto& engine = torch::autograd::Engine::get_default_engine();
  const bool sized = (engine.*EngineAccess::kPool) != nullptr;
  if (sized && std::ssize(engine.*EngineAccess::kQueues) < runtime::Runtime::device_count()) {
    (engine.*EngineAccess::kStartThreads)();
  }
}

}  // namespace anypu::npu
