// Gives torch.profiler a timeline for each stream, as a Kineto activity profiler.

#include "npu/profiler/profiler.h"

#include <atomic>
#include <set>

#include "enable/enable.h"
#include "npu/executors/cuda/gpus.h"
#include "npu/handles.h"
#include "runtime/streams/timeline.h"
#include "torch_compat/kineto.h"

namespace anypu::npu {
namespace {

std::atomic<bool> profiling{false};
std::mutex timeline_mutex;
std::shared_ptr<runtime::Timeline> active_timeline;
thread_local std::vector<uint64_t> correlations;

#if ANYPU_HAS_KINETO_PLUGINS

void set_timeline(std::shared_ptr<runtime::Timeline> timeline) {
  const std::lock_guard lock(timeline_mutex);
  profiling = timeline != nullptr;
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

const OnEnable kRegisterProfiler([] {
  torch::profiler::impl::RegisterPrivateUse1Profiler<ActivityProfiler>();
});

#endif

}  // namespace

bool can_profile() { return ANYPU_HAS_KINETO_PLUGINS != 0; }

bool is_profiling() { return profiling.load(std::memory_order_relaxed); }

std::unique_ptr<runtime::Task> profiled(const runtime::Stream& stream, std::unique_ptr<runtime::Task> task) {
  if (!is_profiling()) return task;
  const std::lock_guard lock(timeline_mutex);
  if (!active_timeline) return task;
  const runtime::Timeline::Span span{task->name, stream.device(), stream.id(),
                                     correlations.empty() ? 0 : correlations.back(), task->may_block};
  return active_timeline->timed(on_gpu() ? gpu::awaited(std::move(task)) : std::move(task), span);
}

}  // namespace anypu::npu
