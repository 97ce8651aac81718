#include "npu/launch/hold.h"

#include <condition_variable>
#include <mutex>

#include "base/interrupt.h"
#include "npu/launch/launch.h"

namespace anypu::npu {

struct Hold::State {
  std::mutex mutex;
  std::condition_variable changed;
  bool released = false;
};

Hold::Hold(std::chrono::duration<double> limit) : state_(std::make_shared<State>()) {
  FunctionWork sleep([state = state_, limit] {
    using Clock = std::chrono::steady_clock;
    const auto end = Clock::now() + std::chrono::duration_cast<Clock::duration>(limit);
    std::unique_lock lock(state->mutex);
    while (!state->released && Clock::now() < end && !work_abandoned()) {
      state->changed.wait_until(lock, std::min(end, Clock::now() + kInterruptPeriod));
    }
  });
  launch(runtime::current_stream(runtime::current_device()),
         {.name = "sleep", .kind = LaunchKind::kWait, .work = std::move(sleep)});
}

void Hold::release() {
  const std::lock_guard lock(state_->mutex);
  state_->released = true;
  state_->changed.notify_all();
}

}  // namespace anypu::npu
