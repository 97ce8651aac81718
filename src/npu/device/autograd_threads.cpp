#include "npu/device/autograd_threads.h"

#include <future>
#include <thread>

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>

#include "npu/handles.h"

namespace anypu::npu {
namespace {

// Names the engine's protected members; there is no public way to add threads.
struct EngineAccess : torch::autograd::Engine {
  static constexpr auto kQueues = &EngineAccess::device_ready_queues_;
  static constexpr auto kPool = &EngineAccess::thread_pool_shared_;
  static constexpr auto kForgetThread = &EngineAccess::decrement_non_reentrant_thread_count;
  static constexpr auto kStartThreads = &EngineAccess::start_device_threads;
};

}  // namespace

void ensure_autograd_threads() {
  auto& engine = torch::autograd::Engine::get_default_engine();
  const bool sized = (engine.*EngineAccess::kPool) != nullptr;
  if (sized && std::ssize(engine.*EngineAccess::kQueues) < runtime::Runtime::device_count()) {
    // Those of a GPU stay asleep on their old queues. The start waits for the count to be exactly the new
    // one.
    for (size_t old = (engine.*EngineAccess::kQueues).size(); old > 0; --old)
      (engine.*EngineAccess::kForgetThread)();
    (engine.*EngineAccess::kStartThreads)();
  }
}

void settle_autograd_threads() {
  if (!runtime::Runtime::started() ||
      (torch::autograd::Engine::get_default_engine().*EngineAccess::kPool) == nullptr)
    return;
  // A thread takes its next task only after it has released the last. This one has no kernel and no Python
  // object.
  std::packaged_task<void()> empty_backward([] {
    for (int index = 0; index < runtime::Runtime::device_count(); ++index) {
      const at::Tensor leaf = at::empty({0}, npu_device(index)).requires_grad_();
      torch::autograd::grad({leaf.view({0})}, {leaf}, {leaf.detach()});
    }
  });
  const std::future<void> done = empty_backward.get_future();
  std::thread worker(std::move(empty_backward));
  if (done.wait_for(std::chrono::seconds(5)) == std::future_status::ready) {
    worker.join();
  } else {
    worker.detach();
  }
}

}  // namespace anypu::npu
