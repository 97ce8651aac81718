#include "distributed/lane.h"

#include "runtime/streams/capture.h"

namespace anypu::distributed {

void CallOrder::before(const runtime::Stream& stream) {
  const std::lock_guard lock(mutex_);
  if (stream.capture() == nullptr) {
    if (latest_end_) latest_end_->block(stream);
  } else if (stream.capture()->id() == capture_) {
    captured_end_->block(stream);
  }
}

void CallOrder::after(const runtime::Stream& stream) {
  const std::lock_guard lock(mutex_);
  if (stream.capture() != nullptr) {
    capture_ = stream.capture()->id();
    return captured_end_.emplace().record(stream);
  }
  const auto end = std::make_shared<runtime::Event>();
  end->record(stream);
  latest_end_ = end;
}

std::shared_ptr<const runtime::Event> CallOrder::latest_end() const {
  const std::lock_guard lock(mutex_);
  return latest_end_;
}

Lane::~Lane() {
  if (!runtime::Runtime::in_bad_fork()) npu::runtime_device(stream.device()).return_stream(stream);
}

}  // namespace anypu::distributed
