#include "tensor_numerics/runtime_kernel.h"

#include <algorithm>
#include <dlfcn.h>
#include <filesystem>

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "compat/native_stream.h"

namespace anypu::tensor_numerics {
namespace {

// The driver's numbers for a device's attributes.
enum Attribute { kProcessors = 16, kMajorVersion = 75, kMinorVersion = 76 };
constexpr int kBlockThreads = 256;
constexpr int kBlocksPerProcessor = 8;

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

// The arguments must have the very types of the C declaration. Both libraries return 0 for success.
template <typename... Arguments>
int try_cuda(void* function, Arguments... arguments) {
  return function != nullptr ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

template <typename... Arguments>
void call_cuda(const char* name, Arguments... arguments) {
  const int status = try_cuda(find_cuda_function(name), arguments...);
  TORCH_CHECK(status == 0, name, " failed with status ", status);
}

int attribute_of(c10::Device device, Attribute attribute) {
  int handle = 0, value = 0;
  call_cuda("cuDeviceGet", &handle, static_cast<int>(device.index()));
  call_cuda("cuDeviceGetAttribute", &value, static_cast<int>(attribute), handle);
  return value;
}

// The device's current stream. A thread gets its context from its first call of CUDA's runtime.
c10::Stream stream_with_context(c10::Device device) {
  static void* const current_context = find_cuda_function("cuCtxGetCurrent");
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  void* context = nullptr;
  if (try_cuda(current_context, &context) != 0 || context == nullptr) stream.query();
  return stream;
}

std::string text_of(void* program, const std::string& getter) {
  size_t size = 0;
  call_cuda((getter + "Size").c_str(), program, &size);
  std::string text(size, '\0');
  call_cuda(getter.c_str(), program, text.data());
  return text;
}

// Machine code, since a driver refuses the PTX of a newer NVRTC. PTX is for a GPU that NVRTC does not know.
std::string compile(const std::string& source, c10::Device device) {
  void* program = nullptr;
  call_cuda("nvrtcCreateProgram", &program, source.c_str(), "anypu.cu", 0, static_cast<const char**>(nullptr),
            static_cast<const char**>(nullptr));
  const std::shared_ptr<void> owner(
      program, [](void* owned) { try_cuda(find_cuda_function("nvrtcDestroyProgram"), &owned); });
  const std::string architecture = c10::str("--gpu-architecture=sm_", attribute_of(device, kMajorVersion),
                                            attribute_of(device, kMinorVersion));
  const char* option = architecture.c_str();
  void* const compile_program = find_cuda_function("nvrtcCompileProgram");
  if (try_cuda(compile_program, program, 1, &option) == 0) return text_of(program, "nvrtcGetCUBIN");
  TORCH_CHECK(try_cuda(compile_program, program, 0, &option) == 0,
              "NVRTC refused a kernel: ", text_of(program, "nvrtcGetProgramLog"));
  return text_of(program, "nvrtcGetPTX");
}

}  // namespace

bool RuntimeKernel::is_supported() {
  static const bool supported =
      find_cuda_function("nvrtcCreateProgram") != nullptr && find_cuda_function("cuLaunchKernel") != nullptr;
  return supported;
}

RuntimeKernel::RuntimeKernel(const std::string& source, c10::Device device)
    : device_(device), processors_(attribute_of(device, kProcessors)) {
  const c10::DeviceGuard guard(device);
  stream_with_context(device);
  void* module = nullptr;
  call_cuda("cuModuleLoadData", &module, static_cast<const void*>(compile(source, device).data()));
  call_cuda("cuModuleGetFunction", &function_, module, "run");
}

void RuntimeKernel::launch(int64_t pieces, void** arguments) const {
  static void* const launch_kernel = find_cuda_function("cuLaunchKernel");
  const c10::DeviceGuard guard(device_);
  const auto blocks = static_cast<unsigned>(
      std::min<int64_t>(pieces / kBlockThreads + 1, int64_t{processors_} * kBlocksPerProcessor));
  const int status = try_cuda(launch_kernel, function_, blocks, 1U, 1U, unsigned{kBlockThreads}, 1U, 1U,
                              /*shared bytes*/ 0U, compat::native_cuda_stream(stream_with_context(device_)),
                              arguments, static_cast<void**>(nullptr));
  TORCH_CHECK(status == 0, "cuLaunchKernel failed with status ", status);
}

}  // namespace anypu::tensor_numerics
