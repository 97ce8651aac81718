#pragma once

#include <chrono>
#include <optional>

#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/StreamGuard.h>

#include "anypu/device.h"

// The functions are thread-safe and do not block. The current stream belongs to the calling thread.
namespace anypu {

// A point in a stream's work. Unlike c10::Event it also works on the CPU, where work is done by the
// time it has been issued. Owns the device's event; movable; not thread-safe.
class Event {
 public:
  Event(c10::DeviceType type, bool enable_timing);

  // Both default to the current stream. Neither blocks the caller.
  void record(std::optional<c10::Stream> stream = {});
  // Holds back the stream's later work until the event has happened.
  void wait(std::optional<c10::Stream> stream = {}) const;

  // True once the event has happened, and before it was recorded.
  bool query() const;
  // Blocks until query() is true.
  void synchronize() const;
  // Milliseconds from this event to `end`. Both must have timing enabled and must have happened.
  double elapsed_time(const Event& end) const;

 private:
  bool on_cpu() const { return event_.device_type() == c10::kCPU; }
  c10::Stream checked(std::optional<c10::Stream> stream) const;

  c10::Event event_;
  std::optional<std::chrono::steady_clock::time_point> recorded_at_;
};

// The device owns its streams, for the life of the process. A lower priority runs first.
// The CPU has one stream.
c10::Stream create_stream(OptionalDevice which = {}, int priority = 0);
c10::Stream current_stream(OptionalDevice which = {});

// Makes the stream and its device current until the guard is destroyed.
[[nodiscard]] c10::StreamGuard use_stream(c10::Stream stream);

// `blocking` asks for sleeping rather than spinning in synchronize(). It is a hint that c10 has no way
// to pass on, so the device's own choice applies.
Event create_event(bool enable_timing = false, bool blocking = false, OptionalDevice which = {});

}  // namespace anypu
