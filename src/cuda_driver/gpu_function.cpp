#include "cuda_driver/gpu_function.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "torch_compat/native_stream.h"

namespace anypu::cuda_driver {
namespace {

// A kernel gets more only by asking.
constexpr unsigned kUsualSharedBytes = 48 << 10;

// The device's current stream. A thread gets its context from its first call of CUDA's runtime.
c10::Stream stream_with_context(c10::Device device) {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  Context context = nullptr;
  if (cuCtxGetCurrent.status_of(&context) != 0 || context == nullptr) stream.query();
  return stream;
}

}  // namespace

GpuFunction::GpuFunction(const std::string& code, const char* name, unsigned threads, unsigned shared_bytes,
                         c10::Device device)
    : device_(device), threads_(threads), shared_bytes_(shared_bytes) {
  const c10::DeviceGuard guard(device);
  stream_with_context(device);
  Module module = nullptr;
  cuModuleLoadData(&module, code.data());
  cuModuleGetFunction(&function_, module, name);
  if (shared_bytes > kUsualSharedBytes)
    cuFuncSetAttribute(function_, KernelAttribute::kMostDynamicSharedBytes, static_cast<int>(shared_bytes));
}

void GpuFunction::launch(std::array<unsigned, 3> blocks, void** arguments) const {
  if (blocks[0] == 0 || blocks[1] == 0 || blocks[2] == 0) return;
  const c10::DeviceGuard guard(device_);
  cuLaunchKernel(function_, blocks[0], blocks[1], blocks[2], threads_, 1, 1, shared_bytes_,
                 torch_compat::native_cuda_stream(stream_with_context(device_)), arguments, nullptr);
}

}  // namespace anypu::cuda_driver
