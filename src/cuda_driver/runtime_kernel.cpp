#include "cuda_driver/runtime_kernel.h"

#include <algorithm>

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

namespace anypu::cuda_driver {
namespace {

constexpr int kBlockThreads = 256;
constexpr int kBlocksPerProcessor = 8;

std::string text_of(Program program, const Function<Program, size_t*>& get_size,
                    const Function<Program, char*>& get_text) {
  size_t size = 0;
  get_size(program, &size);
  std::string text(size, '\0');
  get_text(program, text.data());
  return text;
}

// Machine code, since a driver refuses the PTX of a newer NVRTC. PTX is for a GPU that NVRTC does not know.
std::string compile(const std::string& source, const GpuTraits& gpu) {
  Program program = nullptr;
  nvrtcCreateProgram(&program, source.c_str(), "anypu.cu", 0, nullptr, nullptr);
  const auto destroy = c10::make_scope_exit([&] { nvrtcDestroyProgram.status_of(&program); });
  const std::string architecture = c10::str("--gpu-architecture=sm_", gpu.major, gpu.minor);
  const char* option = architecture.c_str();
  if (nvrtcCompileProgram.status_of(program, 1, &option) == 0)
    return text_of(program, nvrtcGetCUBINSize, nvrtcGetCUBIN);
  TORCH_CHECK(nvrtcCompileProgram.status_of(program, 0, nullptr) == 0,
              "NVRTC refused a kernel: ", text_of(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog));
  return text_of(program, nvrtcGetPTXSize, nvrtcGetPTX);
}

}  // namespace

bool RuntimeKernel::is_supported() { return nvrtcCreateProgram.exists() && cuLaunchKernel.exists(); }

RuntimeKernel::RuntimeKernel(const std::string& source, c10::Device device)
    : traits_(GpuTraits::of(device)), function_(compile(source, traits_), "run", kBlockThreads, 0, device) {}

void RuntimeKernel::launch(int64_t pieces, void** arguments) const {
  const auto blocks = static_cast<unsigned>(
      std::min<int64_t>(pieces / kBlockThreads + 1, int64_t{traits_.processors} * kBlocksPerProcessor));
  function_.launch({blocks, 1, 1}, arguments);
}

}  // namespace anypu::cuda_driver
