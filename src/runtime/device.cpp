#include "runtime/device.h"

#include <algorithm>

#include "base/error.h"
#include "runtime/streams/spoiled_memory.h"

namespace anypu::runtime {

Device::Device(int index, Executor& executor, const Settings& settings, Sanitizer* sanitizer)
    : allocator_(executor, {index, settings.capacity(), settings.chip->allocation_padding,
                            [this] { drain(); }, sanitizer}) {
  allocator_.set_options(settings.allocator);
  for (int id = 0; id < kStreams; ++id) {
    const int priority = id > kStreamsPerPriority ? -1 : 0;
    streams_.push_back(
        std::make_unique<Stream>(index, id, priority, executor.make_queue(index, priority), sanitizer));
  }
}

const Stream& Device::stream(int64_t id) const {
  if (id < 0 || id >= kStreams) {
    throw std::invalid_argument("there is no npu stream with id " + std::to_string(id) +
                                error_line(ErrorModule::kPta, ErrorCode::kValue));
  }
  return *streams_[id];
}

const Stream& Device::next_stream(int priority) {
  const size_t pool = priority < 0 ? 1 : 0;
  return *streams_[1 + pool * kStreamsPerPriority + handed_out_[pool]++ % kStreamsPerPriority];
}

void Device::synchronize() const {
  // All of them finish before any failure is thrown.
  drain();
  if (any_memory_spoiled()) {
    const std::vector<AllocationId> live = allocator_.live_allocations();
    // Otherwise another thread has queued work, which may read what has been freed since.
    if (idle()) forget_spoiled_memory(streams_[0]->device(), live);
  }
  for (const auto& stream : streams_) {
    if (stream->queue().used() || stream->capture() != nullptr) stream->synchronize();
  }
}

void Device::drain() const {
  for (const auto& stream : streams_) stream->drain();
}

bool Device::idle() const {
  return std::ranges::all_of(streams_, [](const auto& stream) { return stream->queue().idle(); });
}

}  // namespace anypu::runtime
