#pragma once

#include <c10/core/Device.h>
#include <c10/core/DispatchKey.h>
#include <c10/core/Stream.h>

#include "runtime/runtime.h"

// Translates between PyTorch's handles and the runtime's objects.
namespace anypu::npu {

inline constexpr c10::DeviceType kNpu = c10::DeviceType::PrivateUse1;

inline c10::Device npu_device(int index) { return {kNpu, static_cast<c10::DeviceIndex>(index)}; }

inline int index_or_current(int index) { return index < 0 ? runtime::current_device() : index; }

// A negative index means the current device. Starts the runtime.
inline runtime::Device& runtime_device(int index) {
  return runtime::Runtime::get().device(index_or_current(index));
}

inline const runtime::Stream& runtime_stream(c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == kNpu, "Expected an npu stream, but got one of ", stream.device());
  return runtime_device(stream.device_index()).stream(stream.id());
}

inline c10::Stream torch_stream(const runtime::Stream& stream) {
  return c10::Stream(c10::Stream::UNSAFE, npu_device(stream.device()), stream.id());
}

inline constexpr c10::DeviceType kGpu = c10::DeviceType::CUDA;
inline constexpr c10::DispatchKey kGpuKey = c10::DispatchKey::CUDA;

inline const chip::Chip& chip() { return *runtime::Runtime::settings().chip; }

}  // namespace anypu::npu
