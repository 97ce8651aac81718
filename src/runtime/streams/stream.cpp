#include "runtime/streams/stream.h"

#include "base/error.h"
#include "runtime/sanitizer/sanitizer.h"
#include "runtime/streams/capture.h"

namespace anypu::runtime {

bool Stream::query() const {
  Event event;
  event.record(*this);
  return event.query();
}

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
  Record record{.sanitizer = stream.sanitizer()};
  if (record.sanitizer != nullptr)
    record.mark = std::make_shared<VectorClock>(record.sanitizer->mark(stream));
  if (Capture* capture = stream.capture()) record.capture = capture->weak_from_this();
  record.fence = stream.queue().fence(timed_);
  const std::lock_guard lock(mutex_);
  record_ = std::move(record);
}

std::shared_ptr<Capture> Event::Record::active_capture() const {
  auto recording = capture.lock();
  return recording && recording->active() ? recording : nullptr;
}

Event::Record Event::latest() const {
  const std::lock_guard lock(mutex_);
  return record_;
}

void Event::block(const Stream& stream) const {
  Record record = latest();
  if (const auto capture = record.active_capture()) return capture->join(stream);
  if (record.fence) stream.queue().wait_for(std::move(record.fence));
  if (record.mark) record.sanitizer->stream_waits(stream, *record.mark);
}

bool Event::query() const {
  const Record record = latest();
  if (!record.fence) return true;
  if (record.active_capture()) refuse_during_capture("Querying");
  record.fence->poll();
  if (!record.fence->reached()) return false;
  if (record.mark) record.sanitizer->host_waited(*record.mark);
  return true;
}

void Event::synchronize() const {
  const Record record = latest();
  if (!record.fence) return;
  if (record.active_capture()) refuse_during_capture("Synchronizing with the host");
  record.fence->wait();
  if (record.mark) record.sanitizer->host_waited(*record.mark);
  record.fence->raise_failure();
}

double Event::milliseconds_until(const Event& end) const {
  const auto from = latest().fence;
  const auto to = end.latest().fence;
  const auto require = [](bool holds, const std::string& what) {
    if (holds) return;
    throw std::runtime_error("elapsed_time: both events must be " + what +
                             error_line(ErrorModule::kPta, ErrorCode::kParam));
  };
  require(timed_ && end.timed_, "created with enable_timing=True");
  require(from && to, "recorded");
  require(from->reached() && to->reached(), "complete; synchronize first");
  return to->milliseconds_since(*from);
}

}  // namespace anypu::runtime
