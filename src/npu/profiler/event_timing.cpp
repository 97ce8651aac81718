#include "npu/profiler/event_timing.h"

#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "npu/handles.h"

namespace anypu::npu {
namespace {

using torch::profiler::impl::ProfilerVoidEventStub;

class EventTiming final : public torch::profiler::impl::ProfilerStubs {
 public:
  void record(c10::DeviceIndex* device, ProfilerVoidEventStub* event, int64_t* cpu_ns) const override {
    if (device != nullptr) *device = static_cast<c10::DeviceIndex>(runtime::current_device());
    if (cpu_ns != nullptr) *cpu_ns = c10::getTime();
    if (!runtime::Runtime::started()) return;
    const runtime::Stream& stream = runtime::current_stream(runtime::current_device());
    // Captured work does not run now.
    if (stream.capture() != nullptr) return;
    const auto recorded = std::make_shared<runtime::Event>(/*timed=*/true);
    recorded->record(stream);
    *event = recorded;
  }

  // In microseconds.
  float elapsed(const ProfilerVoidEventStub* start, const ProfilerVoidEventStub* end) const override {
    const auto* from = static_cast<const runtime::Event*>(start->get());
    const auto* to = static_cast<const runtime::Event*>(end->get());
    if (from == nullptr || to == nullptr) return 0;
    from->synchronize();
    to->synchronize();
    return static_cast<float>(1000 * from->milliseconds_until(*to));
  }

  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> visit) const override { visit(runtime::current_device()); }
  void synchronize() const override { runtime_device(-1).synchronize(); }

  // These are for a card's own tracing tool.
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
};

}  // namespace

void register_event_timing() { torch::profiler::impl::registerPrivateUse1Methods(new EventTiming()); }

}  // namespace anypu::npu
