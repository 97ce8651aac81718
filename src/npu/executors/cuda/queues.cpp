// Note [Issuing]: a stream here is a GPU stream behind a host queue, the issuer. Tasks run on the issuer's
// thread and only tell the GPU of their work. A task that waits for other processes holds up the issuer, and
// with it the stream, but never the GPU or the program. The GPU waits only for events that have been
// recorded, so streams may share one of PyTorch's pool without a deadlock.
#include "npu/executors/cuda/queues.h"

#include <map>
#include <mutex>

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "base/interrupt.h"
#include "cuda_driver/virtual_memory.h"
#include "npu/executors/cuda/gpus.h"
#include "npu/handles.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"
#include "runtime/streams/host_queue.h"
#include "torch_compat/device_allocator.h"
#include "torch_compat/event_flags.h"

namespace anypu::npu::gpu {
namespace {

constinit thread_local bool in_task = false;

// After a fault every call to a GPU throws. Its work then counts as over, and raise_failure tells.
bool is_done_or_failed(c10::function_ref<bool()> query) {
  try {
    return query();
  } catch (const c10::Error&) {
    return true;
  }
}

struct GpuFence final : runtime::Fence {
  GpuFence(std::optional<c10::Stream> stream, bool timed)
      : stream(stream), event(kGpu, torch_compat::event_flag(timed)) {}

  bool reached() const override {
    return issued->reached() && is_done_or_failed([this] { return event.query(); });
  }
  void wait() const override {
    issued->wait();
    wait_interruptibly([this] {
      return is_done_or_failed([this] {
        event.synchronize();
        return true;
      });
    });
  }
  void raise_failure() const override {
    issued->raise_failure();
    if (stream) stream->query();
  }
  double milliseconds_since(const Fence& start) const override {
    return static_cast<const GpuFence&>(start).event.elapsedTime(event);
  }

  // Empty if the queue has never been used.
  const std::optional<c10::Stream> stream;
  c10::Event event;
  // The event has been recorded once this is reached.
  std::shared_ptr<Fence> issued;
};

class GpuQueue final : public runtime::Queue {
 public:
  GpuQueue(c10::Device device, int priority)
      : device_(device),
        priority_(priority),
        issuer_(priority, [this](runtime::Task& task) { run_on_stream(task); }) {}

  void submit(std::unique_ptr<runtime::Task> task) override {
    issuer_.submit(std::move(task));
    ++version_;
  }
  bool run_if_idle(runtime::Task& task) override {
    const bool ran = issuer_.run_if_idle(task);
    ++version_;
    return ran;
  }
  void run_here(runtime::Task& task) override {
    run_on_stream(task);
    ++version_;
  }

  void fill(void* address, size_t bytes, uint8_t value) override {
    const KernelScope scope;
    const at::Tensor memory = alias_of_bytes(address, bytes);
    const bool is_on_another_gpu = memory.device() != device_;
    if (is_on_another_gpu) finish_work_on(device_);
    memory.fill_(value);
    if (is_on_another_gpu) finish_work_on(memory.device());
  }

  std::shared_ptr<runtime::Fence> fence(bool timed) override {
    const std::lock_guard lock(fence_mutex_);
    // Otherwise polling would keep the stream busy with its own events.
    const uint64_t version = version_;
    if (!timed && latest_fence_ && fence_version_ == version) return latest_fence_;
    auto fence = std::make_shared<GpuFence>(timed || used() ? std::optional(stream()) : std::nullopt, timed);
    // An event that is never recorded counts as reached, where a new one would take the GPU a moment.
    if (timed || !idle()) issue([this, fence] { fence->event.record(stream()); });
    fence->issued = issuer_.fence(false);
    fence_version_ = version;
    return latest_fence_ = std::move(fence);
  }

  void wait_for(std::shared_ptr<runtime::Fence> fence) override {
    auto point = std::static_pointer_cast<GpuFence>(std::move(fence));

    issuer_.wait_for(point->issued);
    if (!point->reached()) issue([this, point] { point->event.block(stream()); });
    ++version_;
  }

  bool idle() const override {
    return issuer_.idle() && (!has_stream_ || is_done_or_failed([this] { return stream_->query(); }));
  }
  bool used() const override { return has_stream_ || issuer_.used(); }

 private:
  void run_on_stream(runtime::Task& task) {
    const c10::StreamGuard guard(stream());
    // A thread gets its context from its first call of CUDA's runtime, and cuBLAS warns if that is its own.
    thread_local bool has_context = false;
    if (!std::exchange(has_context, true)) stream().query();
    // What it tells other processes must be true of the work before it.
    if (task.may_block) stream().synchronize();
    const auto leave = c10::make_scope_exit([outer = std::exchange(in_task, true)] { in_task = outer; });
    task.run();
  }

  // Taken on first use, since that gives the process a context on the GPU.
  c10::Stream stream() {
    std::call_once(stream_taken_, [this] {
      stream_ = c10::impl::getDeviceGuardImpl(kGpu)->getNewStream(device_, priority_);
      has_stream_ = true;
    });
    return *stream_;
  }

  template <typename Function>
  void issue(Function function) {
    auto task = runtime::make_task(std::move(function));
    task->name = "An event";
    if (!issuer_.run_if_idle(*task)) issuer_.push(std::move(task));
  }

  const c10::Device device_;
  const int priority_;
  std::once_flag stream_taken_;
  std::optional<c10::Stream> stream_;
  std::atomic<bool> has_stream_{false};
  // Changes with all work but fences.
  std::atomic<uint64_t> version_{0};
  std::mutex fence_mutex_;
  std::shared_ptr<runtime::Fence> latest_fence_;
  uint64_t fence_version_ = 0;
  runtime::HostQueue issuer_;
};

class GpuExecutor final : public runtime::Executor {
 public:
  std::unique_ptr<runtime::Queue> make_queue(int device, int priority) override {
    return std::make_unique<GpuQueue>(kernel_device(device), priority);
  }

  void* map_segment(int device, size_t bytes) override {
    // No kernel runs on the default stream, so PyTorch gives it no block that one may still be using.
    const c10::StreamGuard guard(c10::Stream(c10::Stream::DEFAULT, kernel_device(device)));
    try {
      c10::DataPtr data = allocator_.allocate(bytes);
      void* address = data.get();
      const std::lock_guard lock(mutex_);
      segments_.emplace(address, std::move(data));
      return address;
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
  }

  void unmap_segment(void* address, size_t /*bytes*/) override {
    const std::lock_guard lock(mutex_);
    segments_.erase(address);
    // Other ranks may be waiting for this GPU's memory.
    allocator_.emptyCache();
  }

  void* reserve_addresses(int device, size_t bytes) override {
    const c10::DeviceGuard guard(kernel_device(device));
    return cuda_driver::reserve_addresses(kernel_device(device).index(), bytes);
  }
  void release_addresses(void* address, size_t bytes) override {
    cuda_driver::release_addresses(address, bytes);
  }

  bool map_pages(int device, char* address, size_t bytes, size_t page_size) override {
    const c10::DeviceGuard guard(kernel_device(device));
    const auto map = [&] {
      const c10::DeviceIndex gpus = c10::impl::getDeviceGuardImpl(kGpu)->deviceCount();
      return cuda_driver::map_pages(kernel_device(device).index(), gpus, address, bytes, page_size);
    };
    if (map()) return true;
    // The kernels' temporaries may be cached.
    allocator_.emptyCache();
    return map();
  }
  void unmap_pages(char* address, size_t bytes, size_t page_size) override {
    cuda_driver::unmap_pages(address, bytes, page_size);
  }

 private:
  torch_compat::DeviceAllocator& allocator_ = *torch_compat::device_allocator(kGpu);
  std::mutex mutex_;
  std::map<void*, c10::DataPtr> segments_;
};

}  // namespace

std::unique_ptr<runtime::Executor> make_queues() {
  at::globalContext().lazyInitDevice(kGpu);
  // A card adds up in float32 all the way.
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  return std::make_unique<GpuExecutor>();
}

bool is_in_task() { return in_task; }

}  // namespace anypu::npu::gpu
