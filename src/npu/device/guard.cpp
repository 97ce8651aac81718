#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "npu/device/allocator.h"
#include "npu/device/registration.h"
#include "npu/device/special_streams.h"
#include "npu/findings/capture_rules.h"
#include "npu/findings/findings.h"
#include "npu/handles.h"
#include "npu/kernels/kernel_warnings.h"
#include "torch_compat/event_flags.h"
#include "torch_compat/torch_version.h"

namespace anypu::npu {
namespace {

runtime::Event& as_event(void* event) { return *static_cast<runtime::Event*>(event); }

// PyTorch reaches devices, streams and events through this one interface.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kNpu; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(runtime::Runtime::device_count());
  }
#if ANYPU_HAS_DEVICE_CAPABILITY
  c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override { return {}; }
#endif

  c10::Device getDevice() const override { return npu_device(runtime::current_device()); }
  void setDevice(c10::Device device) const override {
    if (!device.has_index()) return;
    runtime::check_device_index(device.index());
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    runtime::set_current_device(index_or_current(device.index()));
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    if (device != previous) setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    const int index = checked_index(device);
    return c10::Stream(c10::Stream::UNSAFE, npu_device(index), runtime::current_stream_id(index));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, npu_device(checked_index(device)));
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return torch_stream(runtime_device(device.index()).next_stream(priority));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return getNewStream(device, high_priority ? -1 : 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    TORCH_CHECK_VALUE(
        stream.id() >= 0 && stream.id() < runtime_device(previous.device_index()).stream_count(),
        "There is no npu stream with id ", stream.id());
    runtime::set_current_stream_id(previous.device_index(), static_cast<int>(stream.id()));
    return previous;
  }
#if ANYPU_HAS_STREAM_HANDLES
  void* getStreamNativeHandle(c10::Stream stream) const override {
    return const_cast<runtime::Stream*>(&runtime_stream(stream));
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return runtime::Runtime::started() && runtime_stream(stream).capture() != nullptr;
  }
#endif
  bool queryStream(const c10::Stream& stream) const override {
    check_not_external(runtime_stream(stream), "Stream.query", "Cannot query external NPU stream status");
    return runtime_stream(stream).query();
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    check_not_external(runtime_stream(stream), "Stream.synchronize",
                       "not supported in NPUStream::synchronize");
    note_host_sync("Stream.synchronize");
    runtime_stream(stream).synchronize();
    issue_kernel_warnings();
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    note_finding(runtime::Rule::kHostSync, "synchronize", "");
    runtime_device(index).synchronize();
    issue_kernel_warnings();
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    device_allocator().recordStream(data, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "An event of npu:", static_cast<int>(index),
                " cannot be recorded on a stream of ", stream.device());
    const runtime::Stream& target = runtime_stream(stream);
    check_not_external(target, "Event.record");
    if (*event == nullptr) *event = new runtime::Event(torch_compat::is_timed(flag));
    as_event(*event).record(target);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    const runtime::Stream& waiting = runtime_stream(stream);
    check_not_external(waiting, "Event.wait");
    as_event(event).block(waiting);
    check_captured_wait(waiting, as_event(event));
  }
  bool queryEvent(void* event) const override { return event == nullptr || started_event(event).query(); }
  void synchronizeEvent(void* event) const override {
    note_finding(runtime::Rule::kHostSync, "Event.synchronize", "");
    if (event != nullptr) started_event(event).synchronize();
    issue_kernel_warnings();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "elapsed_time: both events must be recorded");
    return started_event(start).milliseconds_until(as_event(end));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<runtime::Event*>(event);
  }

 private:
  // The current device passes unchecked: autograd asks for its stream even when no device is visible.
  static int checked_index(c10::Device device) {
    const int index = index_or_current(device.index());
    if (index != runtime::current_device()) runtime::check_device_index(index);
    return index;
  }

  // In a forked child nothing would ever complete the event, so this throws there.
  static runtime::Event& started_event(void* event) {
    runtime::Runtime::get();
    return as_event(event);
  }
};

}  // namespace

void register_guard() { c10::impl::DeviceGuardImplRegistrar(kNpu, new Guard()); }

}  // namespace anypu::npu
