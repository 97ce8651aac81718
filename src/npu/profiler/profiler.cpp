// Gives torch.profiler a timeline for each stream, as a Kineto activity profiler.

#include "npu/profiler/profiler.h"

#include <set>

#include "npu/handles.h"
#include "npu/kernels/executor.h"
#include "npu/launch/observer.h"
#include "npu/profiler/event_timing.h"
#include "runtime/streams/timeline.h"
#include "torch_compat/kineto.h"

namespace anypu::npu {
namespace {

std::mutex timeline_mutex;
std::shared_ptr<runtime::Timeline> active_timeline;
thread_local std::vector<uint64_t> correlations;

class TimingObserver final : public LaunchObserver {
 public:
  std::unique_ptr<Work> observe(const runtime::Stream& stream, const Launch& launch,
                                std::unique_ptr<Work> work) override {
    const std::lock_guard lock(timeline_mutex);
    // A replay is timed as a whole.
    if (!active_timeline || stream.capture() != nullptr) return work;
    const runtime::Timeline::Span span{launch.name, stream.device(), stream.id(),
                                       correlations.empty() ? 0 : correlations.back(),
                                       launch.involves_others() || work->may_block};
    return wrap_work(std::move(work),
                     [timeline = active_timeline, span = span](Work& inner, RandomDraw numbers) mutable {
                       span.start = std::chrono::system_clock::now();
                       inner.execute(numbers);
                       executor().finish_issued_work();
                       span.end = std::chrono::system_clock::now();
                       timeline->add(span);
                     });
  }
};

TimingObserver& timing_observer = *new TimingObserver();

#if ANYPU_HAS_KINETO_PLUGINS

void set_timeline(std::shared_ptr<runtime::Timeline> timeline) {
  const std::lock_guard lock(timeline_mutex);
  timing_observer.set_active(timeline != nullptr);
  active_timeline = std::move(timeline);
}

class ProfilerSession final : public libkineto::IActivityProfilerSession {
 public:
  void start() override { set_timeline(timeline_); }
  // PyTorch has synchronized the device by now.
  void stop() override { set_timeline(nullptr); }
  std::vector<std::string> errors() override { return {}; }

  void pushCorrelationId(uint64_t id) override { correlations.push_back(id); }
  void popCorrelationId() override {
    if (!correlations.empty()) correlations.pop_back();
  }

  void processTrace(libkineto::ActivityLogger& logger) override { processTrace(logger, nullptr, 0, 0); }
  void processTrace(libkineto::ActivityLogger& logger, libkineto::getLinkedActivityCallback find_launcher,
                    int64_t start_time, int64_t /*end_time*/) override {
    std::set<std::pair<int, int>> streams;
    for (const runtime::Timeline::Span& span : timeline_->take()) {
      buffer_->emplace_activity(buffer_->span, libkineto::ActivityType::CONCURRENT_KERNEL, span.name);
      libkineto::GenericTraceActivity& activity = *buffer_->activities.back();
      activity.startTime = libkineto::timeSinceEpoch(span.start);
      activity.endTime = libkineto::timeSinceEpoch(span.end);
      activity.device = span.device;
      activity.resource = span.stream;
      activity.addMetadata("collective", span.collective ? 1 : 0);
      if (find_launcher) activity.linked = find_launcher(static_cast<int32_t>(span.correlation));
      activity.log(logger);
      streams.emplace(span.device, span.stream);
    }
    for (const auto& [device, stream] : streams) {
      // Sorted below the host's threads, as a GPU is.
      logger.handleDeviceInfo({device, 5'000'000 + device, "npu:" + std::to_string(device), "NPU"},
                              start_time);
      logger.handleResourceInfo(torch_compat::stream_resource(device, stream), start_time);
    }
  }

  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return std::move(buffer_); }

 private:
  std::shared_ptr<runtime::Timeline> timeline_ = std::make_shared<runtime::Timeline>();
  std::unique_ptr<libkineto::CpuTraceBuffer> buffer_ = std::make_unique<libkineto::CpuTraceBuffer>();
};

class ActivityProfiler final : public libkineto::IActivityProfiler {
 public:
  using Activities = std::set<libkineto::ActivityType>;

  const std::string& name() const override { return name_; }
  const Activities& availableActivities() const override { return available_; }
  std::unique_ptr<libkineto::IActivityProfilerSession> configure(
      const Activities& wanted, const libkineto::Config& /*config*/) override {
    if (!wanted.contains(libkineto::ActivityType::CONCURRENT_KERNEL)) return nullptr;
    return std::make_unique<ProfilerSession>();
  }
  std::unique_ptr<libkineto::IActivityProfilerSession> configure(int64_t /*start*/, int64_t /*duration*/,
                                                                 const Activities& wanted,
                                                                 const libkineto::Config& config) override {
    return configure(wanted, config);
  }

 private:
  std::string name_ = "npu";
  Activities available_{libkineto::ActivityType::CONCURRENT_KERNEL};
};

#endif

}  // namespace

bool can_profile() { return ANYPU_HAS_KINETO_PLUGINS != 0; }

void register_profiler() {
  timing_observer.add();
  register_event_timing();
#if ANYPU_HAS_KINETO_PLUGINS
  torch::profiler::impl::RegisterPrivateUse1Profiler<ActivityProfiler>();
#endif
}

}  // namespace anypu::npu
