#include "cuda_driver/driver.h"

#include <dlfcn.h>
#include <filesystem>

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "torch_compat/native_stream.h"

namespace anypu::cuda_driver {
namespace {

// The driver's numbers for the attributes of devices and of functions.
enum DeviceAttribute {
  kProcessors = 16,
  kThreadsPerProcessor = 39,
  kMajorVersion = 75,
  kMinorVersion = 76,
  kRegistersPerProcessor = 82
};
constexpr int kMostDynamicSharedBytes = 8;
// A kernel gets more only by asking.
constexpr unsigned kUsualSharedBytes = 48 << 10;

// The device's current stream. A thread gets its context from its first call of CUDA's runtime.
c10::Stream stream_with_context(c10::Device device) {
  static void* const current_context = find_cuda_function("cuCtxGetCurrent");
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  void* context = nullptr;
  if (try_cuda(current_context, &context) != 0 || context == nullptr) stream.query();
  return stream;
}

}  // namespace

void* find_cuda_function(const char* name) {
  if (void* function = dlsym(RTLD_DEFAULT, name)) return function;
  // This library of PyTorch's exists to bring in the driver and the matching NVRTC.
  static void* const library = [] {
    Dl_info torch{};
    dladdr(reinterpret_cast<void*>(&at::globalContext), &torch);
    return dlopen(std::filesystem::path(torch.dli_fname).replace_filename("libcaffe2_nvrtc.so").c_str(),
                  RTLD_LAZY);
  }();
  return library != nullptr ? dlsym(library, name) : nullptr;
}

GpuTraits GpuTraits::of(c10::Device device) {
  int handle = 0;
  call_cuda("cuDeviceGet", &handle, static_cast<int>(device.index()));
  const auto attribute = [handle](DeviceAttribute which) {
    int value = 0;
    call_cuda("cuDeviceGetAttribute", &value, static_cast<int>(which), handle);
    return value;
  };
  return {attribute(kMajorVersion), attribute(kMinorVersion), attribute(kProcessors),
          attribute(kRegistersPerProcessor), attribute(kThreadsPerProcessor)};
}

GpuFunction::GpuFunction(const std::string& code, const char* name, unsigned threads, unsigned shared_bytes,
                         c10::Device device)
    : device_(device), threads_(threads), shared_bytes_(shared_bytes) {
  const c10::DeviceGuard guard(device);
  stream_with_context(device);
  void* module = nullptr;
  call_cuda("cuModuleLoadData", &module, static_cast<const void*>(code.data()));
  call_cuda("cuModuleGetFunction", &function_, module, name);
  if (shared_bytes > kUsualSharedBytes)
    call_cuda("cuFuncSetAttribute", function_, kMostDynamicSharedBytes, static_cast<int>(shared_bytes));
}

void GpuFunction::launch(std::array<unsigned, 3> blocks, void** arguments) const {
  static void* const launch_kernel = find_cuda_function("cuLaunchKernel");
  if (blocks[0] == 0 || blocks[1] == 0 || blocks[2] == 0) return;
  const c10::DeviceGuard guard(device_);
  const int status = try_cuda(launch_kernel, function_, blocks[0], blocks[1], blocks[2], threads_, 1U, 1U,
                              shared_bytes_, torch_compat::native_cuda_stream(stream_with_context(device_)),
                              arguments, static_cast<void**>(nullptr));
  TORCH_CHECK(status == 0, "cuLaunchKernel failed with status ", status);
}

}  // namespace anypu::cuda_driver
