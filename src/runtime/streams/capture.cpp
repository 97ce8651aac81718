#include "runtime/streams/capture.h"

#include "base/error.h"
#include "runtime/streams/stream.h"

namespace anypu::runtime {

void Capture::join(const Stream& stream) {
  const std::lock_guard lock(mutex_);
  if (stream.capture() == this) return;
  if (stream.capture() != nullptr) refuse_during_capture("Joining a second capture");
  stream.capture_ = this;
  streams_.push_back(&stream);
}

void Capture::end() {
  const std::lock_guard lock(mutex_);
  active_ = false;
  for (const Stream* stream : streams_) stream->capture_ = nullptr;
  streams_.clear();
}

void refuse_during_capture(const char* what) {
  throw std::runtime_error(
      std::string(what) +
      " is not permitted while the stream is being captured, since captured work has not run." +
      error_line(ErrorModule::kPta, ErrorCode::kNotSupported));
}

}  // namespace anypu::runtime
