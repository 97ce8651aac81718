#include "cuda_driver/runtime_kernel.h"

#include <algorithm>
#include <memory>

namespace anypu::cuda_driver {
namespace {

constexpr int kBlockThreads = 256;
constexpr int kBlocksPerProcessor = 8;

std::string text_of(void* program, const std::string& getter) {
  size_t size = 0;
  call_cuda((getter + "Size").c_str(), program, &size);
  std::string text(size, '\0');
  call_cuda(getter.c_str(), program, text.data());
  return text;
}

// Machine code, since a driver refuses the PTX of a newer NVRTC. PTX is for a GPU that NVRTC does not know.
std::string compile(const std::string& source, const GpuTraits& gpu) {
  void* program = nullptr;
  call_cuda("nvrtcCreateProgram", &program, source.c_str(), "anypu.cu", 0, static_cast<const char**>(nullptr),
            static_cast<const char**>(nullptr));
  const std::shared_ptr<void> owner(
      program, [](void* owned) { try_cuda(find_cuda_function("nvrtcDestroyProgram"), &owned); });
  const std::string architecture = c10::str("--gpu-architecture=sm_", gpu.major, gpu.minor);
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
    : traits_(GpuTraits::of(device)), function_(compile(source, traits_), "run", kBlockThreads, 0, device) {}

void RuntimeKernel::launch(int64_t pieces, void** arguments) const {
  const auto blocks = static_cast<unsigned>(
      std::min<int64_t>(pieces / kBlockThreads + 1, int64_t{traits_.processors} * kBlocksPerProcessor));
  function_.launch({blocks, 1, 1}, arguments);
}

}  // namespace anypu::cuda_driver
