#include "npu/device/event_clock.h"

#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <memory>

#include "npu/errors.h"
#include "npu/handles.h"

namespace anypu::npu {
namespace {

// Events tell only how far apart they are, so each is measured from one whose time is known.
struct ClockOrigin {
  explicit ClockOrigin(runtime::Device& device) {
    const runtime::Stream& idle = device.borrow_stream();
    event.record(idle);
    event.synchronize();
    time = std::chrono::steady_clock::now().time_since_epoch();
    device.return_stream(idle);
  }

  runtime::Event event{/*timed=*/true};
  std::chrono::duration<double, std::micro> time{};
};

// No mutex, since the wait releases an interpreter's lock.
const ClockOrigin& clock_origin(int device) {
  static std::array<std::atomic<const ClockOrigin*>, runtime::kMaxDevices> origins{};
  const ClockOrigin* known = origins[device];
  if (known != nullptr) return *known;
  auto made = std::make_unique<ClockOrigin>(runtime_device(device));
  return origins[device].compare_exchange_strong(known, made.get()) ? *made.release() : *known;
}

}  // namespace

int64_t recorded_time(const c10::Event& event) {
  TORCH_CHECK(event.device_type() == kNpu && event.was_marked_for_recording(),
              "Event must be recorded before getting recorded timestamp.", pta_error(ErrorCode::kInternal));
  event.synchronize();
  const ClockOrigin& origin = clock_origin(event.device_index());
  const auto& reached = *static_cast<const runtime::Event*>(event.eventId());
  return std::llround(origin.time.count() + 1000 * origin.event.milliseconds_until(reached));
}

}  // namespace anypu::npu
