#include "anypu/stream.h"

#include "portable/device/detection.h"
#include "torch_compat/event_flags.h"

namespace anypu {

Event::Event(c10::DeviceType type, bool enable_timing)
    : event_(type, torch_compat::event_flag(enable_timing)) {}

c10::Stream Event::checked(std::optional<c10::Stream> stream) const {
  if (!stream) return current_stream(event_.device_type());
  TORCH_CHECK_VALUE(stream->device_type() == event_.device_type(), "an event of type ", event_.device_type(),
                    " cannot be used with a stream on ", stream->device());
  return *stream;
}

void Event::record(std::optional<c10::Stream> stream) {
  const c10::Stream chosen = checked(stream);
  if (on_cpu()) {
    recorded_at_ = std::chrono::steady_clock::now();
  } else {
    event_.record(chosen);
  }
}

void Event::wait(std::optional<c10::Stream> stream) const {
  if (!on_cpu()) event_.block(checked(stream));
}

bool Event::query() const { return on_cpu() || event_.query(); }

void Event::synchronize() const {
  if (!on_cpu()) event_.synchronize();
}

double Event::elapsed_time(const Event& end) const {
  if (!on_cpu() || !end.on_cpu()) return event_.elapsedTime(end.event_);
  TORCH_CHECK_VALUE(torch_compat::is_timed(event_.flag()) && torch_compat::is_timed(end.event_.flag()),
                    "elapsed_time: both events must be created with enable_timing");
  TORCH_CHECK_VALUE(recorded_at_ && end.recorded_at_, "elapsed_time: both events must be recorded first");
  return std::chrono::duration<double, std::milli>(*end.recorded_at_ - *recorded_at_).count();
}

c10::Stream create_stream(OptionalDevice which, int priority) {
  const c10::Device chosen = portable::started_device(which);
  return c10::impl::getDeviceGuardImpl(chosen.type())->getNewStream(chosen, priority);
}

c10::Stream current_stream(OptionalDevice which) {
  const c10::Device chosen = portable::started_device(which);
  return c10::impl::getDeviceGuardImpl(chosen.type())->getStream(chosen);
}

c10::StreamGuard use_stream(c10::Stream stream) { return c10::StreamGuard(stream); }

Event create_event(bool enable_timing, bool /*blocking*/, OptionalDevice which) {
  return {portable::started_device(which).type(), enable_timing};
}

}  // namespace anypu
