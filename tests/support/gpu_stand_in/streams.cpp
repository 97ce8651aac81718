#include <chrono>
#include <deque>
#include <map>

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#include "stand_in.h"

namespace stand_in {
namespace {

using Clock = std::chrono::steady_clock;
constexpr int kGpus = 2;
constexpr int kPooledStreams = 32;

struct Lane {
  void advance_to(uint64_t point) {
    while (done < point) {
      const auto effect = std::move(pending.front());
      pending.pop_front();
      ++done;
      effect();
    }
  }
  // The first answer is always no, and polling ends.
  bool poll(uint64_t point) {
    const bool reached = done >= point;
    advance_to(point);
    return reached;
  }
  uint64_t end() const { return done + pending.size(); }

  std::deque<std::function<void()>> pending;
  uint64_t done = 0;
};

struct Record {
  Lane* lane;
  uint64_t point;
  bool timed;
  std::shared_ptr<Clock::time_point> time;
};

thread_local c10::DeviceIndex current_gpu = 0;
thread_local std::array<c10::StreamId, kGpus> current_ids{};

Lane& lane_of(c10::Stream stream) {
  static auto& lanes = *new std::map<std::pair<int, c10::StreamId>, Lane>();
  TORCH_CHECK(stream.device_type() == c10::kCUDA, "not a CUDA stream: ", stream);
  return lanes[{stream.device_index(), stream.id()}];
}

Record& record_of(void* event) { return *static_cast<Record*>(event); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return visible != nullptr && *visible == '\0' ? 0 : kGpus;
  }
  c10::Device getDevice() const override { return {c10::kCUDA, current_gpu}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() >= 0 && device.index() < kGpus, "invalid device ordinal");
    current_gpu = device.index();
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_gpu = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device.index()); }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<int> taken{0};
    return c10::Stream(c10::Stream::UNSAFE, device, 1 + taken++ % kPooledStreams);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(current_ids.at(stream.device_index()), stream.id()));
  }
#if TORCH_VERSION_MINOR >= 12
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());
  }
#endif
  bool queryStream(const c10::Stream& stream) const override {
    const auto lock = lock_gpus();
    return lane_of(stream).poll(lane_of(stream).end());
  }
  void synchronizeStream(const c10::Stream& stream) const override { finish(stream); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    const auto lock = lock_gpus();
    const auto time = std::make_shared<Clock::time_point>();
    // A GPU would have done the work long before anybody asks.
    defer(stream, [time, now = Clock::now()] { *time = now; });
    destroyEvent(*event, 0);
    *event =
        new Record{&lane_of(stream), lane_of(stream).end(), flag == c10::EventFlag::BACKEND_DEFAULT, time};
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Record*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr)
      defer(stream, [record = record_of(event)] { record.lane->advance_to(record.point); });
  }
  bool queryEvent(void* event) const override {
    const auto lock = lock_gpus();
    return event == nullptr || record_of(event).lane->poll(record_of(event).point);
  }
  void synchronizeEvent(void* event) const override { queryEvent(event); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(record_of(start).timed && record_of(end).timed && queryEvent(start) && queryEvent(end),
                "the events are not timed, or not ready");
    return std::chrono::duration<double, std::milli>(*record_of(end).time - *record_of(start).time).count();
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

}  // namespace

std::unique_lock<std::recursive_mutex> lock_gpus() {
  static auto& mutex = *new std::recursive_mutex();
  return std::unique_lock(mutex);
}

c10::Stream current_stream(c10::DeviceIndex device) {
  if (device < 0) device = current_gpu;
  return c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, device}, current_ids.at(device));
}

void defer(c10::Stream stream, std::function<void()> effect) {
  const auto lock = lock_gpus();
  lane_of(stream).pending.push_back(std::move(effect));
}

void after_pending(c10::Stream stream, std::function<void()> effect) {
  const auto lock = lock_gpus();
  lane_of(stream).pending.empty() ? effect() : defer(stream, std::move(effect));
}

void finish(c10::Stream stream) {
  const auto lock = lock_gpus();
  lane_of(stream).advance_to(lane_of(stream).end());
}

}  // namespace stand_in
