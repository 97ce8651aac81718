// The times in DistributedDataParallel's logging data. Without a timer for the device, DDP warns.

#include <map>

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "distributed/registration.h"
#include "npu/handles.h"

namespace anypu::distributed {
namespace {

// CUDA's timer waits for its events. That would order the program's streams and hide their races, so this one
// leaves out the steps that are still running.
class DdpTimer final : public c10d::Timer {
 public:
  explicit DdpTimer(c10::Device device) : device_(device.index()) {}

  void record(Event event) override {
    Timer::record(event);
    if (event == Event::kForwardStart) fences_.clear();
    const runtime::Stream& stream = runtime::current_stream(device_);
    if (stream.capture() == nullptr) fences_[event] = stream.queue().fence(/*timed=*/true);
  }

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const auto from = fences_[start], to = fences_[end];
    if (!from || !to || !from->reached() || !to->reached()) return std::nullopt;
    const double milliseconds = to->milliseconds_since(*from);
    return milliseconds < 0 ? std::nullopt : std::optional(static_cast<int64_t>(milliseconds * 1e6));
  }

 private:
  int device_;
  std::map<Event, std::shared_ptr<runtime::Fence>> fences_;
};

}  // namespace

void register_ddp_timer() {
  c10d::TimerRegistry()->Register(npu::kNpu, [](c10::Device device) -> std::unique_ptr<c10d::Timer> {
    return std::make_unique<DdpTimer>(device);
  });
}

}  // namespace anypu::distributed
