#include "runtime/stream.h"

#include "runtime/error.h"

namespace anypu::runtime {

bool Stream::query() const { return queue_->idle(); }

void Stream::synchronize() const {
  Event event;
  event.record(*this);
  event.synchronize();
}

void Stream::wait_stream(const Stream& other) const {
  Event event;
  event.record(other);
  event.block(*this);
}

void Event::record(const Stream& stream) {
  auto fence = stream.queue().fence(timed_);
  const std::lock_guard lock(mutex_);
  fence_ = std::move(fence);
}

std::shared_ptr<Fence> Event::latest() const {
  const std::lock_guard lock(mutex_);
  return fence_;
}

void Event::block(const Stream& stream) const {
  if (auto fence = latest()) stream.queue().wait_for(std::move(fence));
}

bool Event::query() const {
  const auto fence = latest();
  return !fence || fence->reached();
}

void Event::synchronize() const {
  const auto fence = latest();
  if (!fence) return;
  fence->wait();
  fence->raise_failure();
}

double Event::milliseconds_until(const Event& end) const {
  const auto from = latest();
  const auto to = end.latest();
  const auto require = [](bool holds, const std::string& what) {
    if (holds) return;
    throw std::runtime_error("elapsed_time: both events must be " + what +
                             error_line(ErrorModule::kPta, ErrorCode::kParam));
  };
  require(timed_ && end.timed_, "created with enable_timing=True");
  require(from && to, "recorded");
  require(from->reached() && to->reached(), "complete; synchronize first");
  return std::chrono::duration<double, std::milli>(to->time() - from->time()).count();
}

}  // namespace anypu::runtime
