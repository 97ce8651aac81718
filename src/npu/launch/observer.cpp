#include "npu/launch/observer.h"

#include <vector>

#include "npu/findings/source_line.h"
#include "runtime/sanitizer/capture_order.h"

namespace anypu::npu {
namespace {

auto& launch_observers = *new std::vector<LaunchObserver*>();

class RaceObserver final : public LaunchObserver {
 public:
  std::unique_ptr<Work> observe(const runtime::Stream& stream, const Launch& launch,
                                std::unique_ptr<Work> work) override {
    std::vector<runtime::Use> uses;
    uses.reserve(launch.accesses.size());
    for (const Access& access : launch.accesses) uses.push_back(access.as_use());
    const runtime::LaunchStamp stamp{.operation = launch.name,
                                     .site = current_source_line().text,
                                     .stream = &stream,
                                     .collective = launch.kind == LaunchKind::kCollective};
    if (const runtime::Capture* capture = stream.capture()) {
      static_cast<runtime::CaptureOrder&>(*capture->observer()).launching(stamp, uses);
    } else {
      runtime::Runtime::sanitizer()->launching(stamp, uses);
    }
    return work;
  }
};

}  // namespace

std::atomic<int> LaunchObserver::active_count_{0};

void LaunchObserver::add() { launch_observers.push_back(this); }

void LaunchObserver::set_active(bool active) {
  if (active_.exchange(active) != active) active_count_ += active ? 1 : -1;
}

std::unique_ptr<Work> LaunchObserver::show_to_all(const runtime::Stream& stream, const Launch& launch,
                                                  std::unique_ptr<Work> work) {
  for (LaunchObserver* observer : launch_observers) {
    if (observer->active_) work = observer->observe(stream, launch, std::move(work));
  }
  return work;
}

void observe_races() {
  static auto& observer = *new RaceObserver();
  observer.add();
  observer.set_active(runtime::Runtime::settings().sanitize);
}

}  // namespace anypu::npu
