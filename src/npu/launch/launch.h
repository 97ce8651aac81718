#pragma once

#include <memory>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "npu/handles.h"
#include "runtime/streams/task.h"

// The one place that all device work passes, with what it reads and writes.
namespace anypu::npu {

// Memory that a launch uses. It borrows the tensor's sizes and strides for the length of the call.
struct Access {
  static Access of(const at::TensorBase& tensor, bool writes) {
    const auto* base = static_cast<const char*>(tensor.storage().data());
    const size_t item = tensor.itemsize();
    return {base + tensor.storage_offset() * item, item, tensor.sizes(), tensor.strides(), writes};
  }
  static Access bytes(const void* first, size_t count, bool writes) { return {first, count, {}, {}, writes}; }

  runtime::Use as_use() const {
    return {{first, item_size, {sizes.data(), sizes.size()}, {strides.data(), strides.size()}}, writes};
  }

  const void* first;
  size_t item_size;
  c10::IntArrayRef sizes;
  c10::IntArrayRef strides;
  bool writes;
};
inline Access reads(const at::TensorBase& tensor) { return Access::of(tensor, false); }
inline Access writes(const at::TensorBase& tensor) { return Access::of(tensor, true); }

// Tiny work runs on the calling thread if its stream is idle, which is cheaper than handing it over.
enum class WorkSize { kTiny, kAny };

// Queues the task and returns. `name` must outlive the process's streams. An exception from the task is
// thrown by the next synchronization. The task holds addresses or aliases, never npu tensors: holding
// those would hide the early reuse of memory that a card shows.
void launch_task(const runtime::Stream& stream, const char* name, c10::ArrayRef<Access> accesses,
                 std::unique_ptr<runtime::Task> task, WorkSize size = WorkSize::kAny);

// The short way for tiny work: runs the task now if the stream is idle and nothing observes launches.
bool run_unannounced(const runtime::Stream& stream, const char* name, runtime::Task& task);

// Synchronizes the stream, then runs the work on the calling thread, where its exceptions go.
void launch_and_wait(const runtime::Stream& stream, const char* name, c10::ArrayRef<Access> accesses,
                     c10::function_ref<void()> work);

// Shows the sanitizer, if it is on, what is about to be launched. The two functions above do that themselves.
void look_for_races(const runtime::Stream& stream, const char* name, std::span<const runtime::Use> uses,
                    bool collective);

// Whether a kernel may run on the stream ahead of its launch, which nothing that observes launches would see.
bool may_run_unannounced(const runtime::Stream& stream);

// Calls the work as a task should: PyTorch's errors lose their C++ backtrace, and warnings wait for the host.
void run_as_task(c10::function_ref<void()> work);

template <typename Work>
std::unique_ptr<runtime::Task> make_kernel_task(Work work) {
  return runtime::make_task([work = std::move(work)]() mutable { run_as_task(work); });
}

template <typename Work>
void launch(c10::Stream stream, const char* name, c10::ArrayRef<Access> accesses, Work work) {
  launch_task(runtime_stream(stream), name, accesses, make_kernel_task(std::move(work)));
}

// For work that waits for something outside the process's streams, as a collective does for other ranks.
template <typename Work>
void launch_blocking(c10::Stream stream, const char* name, c10::ArrayRef<Access> accesses, Work work) {
  auto task = make_kernel_task(std::move(work));
  task->may_block = true;
  launch_task(runtime_stream(stream), name, accesses, std::move(task));
}

}  // namespace anypu::npu
