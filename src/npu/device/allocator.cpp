#include "npu/device/allocator.h"

#include <ATen/core/Tensor.h>

#include "base/error.h"
#include "npu/device/registration.h"
#include "npu/device/sleep.h"
#include "npu/dry/accounting.h"
#include "npu/faults/faults.h"
#include "npu/findings/source_line.h"
#include "npu/handles.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"
#include "npu/launch/launch.h"
#include "runtime/streams/capture.h"

namespace anypu::npu {
namespace {

constinit thread_local DevicePool thread_pool;

void tell_profiler(void* address, int64_t change, const runtime::Stream& stream) {
  if (!c10::memoryProfilingEnabled()) return;
  const runtime::MemoryStats stats = runtime_device(stream.device()).allocator().stats();
  c10::reportMemoryUsageToProfiler(address, change, stats.allocated_bytes[0].current,
                                   stats.reserved_bytes[0].current, npu_device(stream.device()));
}

void free_block(void* context) {
  // A forked child has neither the memory nor, perhaps, an unlocked allocator.
  if (context == nullptr || runtime::Runtime::in_bad_fork()) return;
  auto* block = static_cast<runtime::Block*>(context);
  const auto [address, size, stream] = std::tuple(block->address, block->size, block->stream);
  if (is_dry_run()) account_for_free(*block);
  block->owner->free(block);
  tell_profiler(address, -static_cast<int64_t>(size), *stream);
}

runtime::PoolId pool_for(const runtime::Stream& stream) {
  if (const runtime::Capture* capture = stream.capture()) return capture->pool();
  return thread_pool.first == stream.device() ? thread_pool.second : runtime::PoolId();
}

void copy_stats(const runtime::PoolStats& from, c10::CachingAllocator::StatArray& to) {
  for (size_t pool = 0; pool < from.size(); ++pool) copy_stat(from[pool], to[pool]);
}

void queue_byte_copy(const runtime::Stream& stream, const char* name, void* to, const void* from,
                     size_t bytes) {
  FunctionWork copy([to = alias_of_bytes(to, bytes), from = alias_of_bytes(from, bytes)] {
    const KernelScope scope;
    executor().copy(to, from);
  });
  launch(stream, {.name = name,
                  .kind = LaunchKind::kCopy,
                  .accesses = {Access::bytes(from, bytes, Access::Mode::kRead),
                               Access::bytes(to, bytes, Access::Mode::kWrite)},
                  .work = std::move(copy)});
}

class NpuAllocator final : public torch_compat::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return allocate_on(runtime::current_stream(runtime::current_device()), bytes);
  }
  // Copy-on-write would take a pointer's context for its data.
  bool is_simple_data_ptr(const c10::DataPtr& /*data*/) const override { return false; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    queue_byte_copy(runtime::current_stream(runtime::current_device()), "copy", to, from, bytes);
  }

  bool initialized() override { return runtime::Runtime::started(); }
  void emptyCache(torch_compat::MempoolId_t /*pool*/) override {
    if (!initialized()) return;
    for (int index = 0; index < runtime::Runtime::device_count(); ++index) of(index).empty_cache();
    tell_owners_of_returned_segments();
  }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (runtime::Block* block = block_of(data)) block->owner->record_stream(block, runtime_stream(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const runtime::MemoryStats from = of(index).stats();
    c10::CachingDeviceAllocator::DeviceStats to;
    copy_stats(from.allocation, to.allocation);
    copy_stats(from.segment, to.segment);
    copy_stats(from.active, to.active);
    copy_stats(from.inactive_split, to.inactive_split);
    copy_stats(from.allocated_bytes, to.allocated_bytes);
    copy_stats(from.reserved_bytes, to.reserved_bytes);
    copy_stats(from.active_bytes, to.active_bytes);
    copy_stats(from.inactive_split_bytes, to.inactive_split_bytes);
    copy_stats(from.requested_bytes, to.requested_bytes);
    to.num_alloc_retries = from.num_alloc_retries;
    to.num_ooms = from.num_ooms;
    to.num_device_alloc = from.num_device_alloc;
    to.num_device_free = from.num_device_free;
    to.num_sync_all_streams = from.num_sync_all_streams;
    to.max_split_size = static_cast<int64_t>(of(index).options().max_split_size);
    return to;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override { of(index).reset_accumulated_stats(); }
  void resetPeakStats(c10::DeviceIndex index) override { of(index).reset_peak_stats(); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    return {of(index).unreserved_bytes(), of(index).capacity()};
  }

 private:
  static runtime::CachingAllocator& of(int index) { return runtime_device(index).allocator(); }
};

}  // namespace

void register_allocator() {
  block_deleter = free_block;
  observe_sleep();
  c10::SetAllocator(kNpu, &device_allocator());
}

torch_compat::DeviceAllocator& device_allocator() {
  static auto& allocator = *new NpuAllocator();
  return allocator;
}

c10::DataPtr allocate_on(const runtime::Stream& stream, size_t bytes, bool blank) {
  const c10::Device device = npu_device(stream.device());
  if (bytes == 0) return {nullptr, nullptr, free_block, device};
  try {
    if (faults_armed()) fail_allocation_if_due(stream.device(), bytes);
    runtime::Block* block =
        runtime_device(stream.device()).allocator().allocate(bytes, stream, pool_for(stream));
    tell_profiler(block->address, static_cast<int64_t>(block->size), stream);
    if (is_dry_run()) account_for(*block);
    c10::DataPtr data{block->address, block, free_block, device};
    if (runtime::Sanitizer* sanitizer = runtime::Runtime::sanitizer()) {
      sanitizer->allocated({block->address, bytes}, {&stream, block->small}, current_source_line().text,
                           blank && !is_dry_run());
    }
    if (block->pool->can_sleep) tell_owner_of(*block);
    return data;
  } catch (const OutOfMemory& error) {
    if (is_dry_run()) account_for_shortage(stream.device(), bytes);
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  }
}

DevicePool exchange_thread_pool(DevicePool pool) { return std::exchange(thread_pool, pool); }

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const runtime::Stream& stream = runtime::current_stream(storage.device().index());
  const size_t kept = storage.data() == nullptr ? 0 : std::min(bytes, storage.nbytes());
  const c10::DataPtr old = storage.set_data_ptr(allocate_on(stream, bytes));
  storage.set_nbytes(bytes);
  // Sharding frees and refills the storage of the weights that it gathers.
  if (kept == 0 && is_dry_run())
    runtime::Ledger::of_process().label(storage.data(), runtime::MemoryKind::kBuffers);
  if (kept == 0) return;
  queue_byte_copy(stream, "resize_", storage.mutable_data(), old.get(), kept);
  // The copy is ours, so keeping the old block until it is done is too.
  device_allocator().recordStream(old, torch_stream(stream));
}

void erase_stream(const c10::DataPtr& data, c10::Stream stream) {
  if (data.get() == nullptr) return;
  runtime::Block* block = block_of(data);
  if (block == nullptr) {
    TORCH_WARN_ONCE("erase_stream does nothing for memory that is not from the npu caching allocator");
  } else if (block->stream == &runtime::current_stream(data.device().index())) {
    block->owner->erase_stream(block, runtime_stream(stream));
  }
}

}  // namespace anypu::npu
