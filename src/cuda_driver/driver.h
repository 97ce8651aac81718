#pragma once

#include <array>
#include <string>

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

// NVIDIA's driver and NVRTC, found at run time, for the kernels that are compiled on first use.
namespace anypu::cuda_driver {

// Null if it is missing, as where PyTorch drives something other than an NVIDIA GPU as "cuda".
void* find_cuda_function(const char* name);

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

struct GpuTraits {
  static GpuTraits of(c10::Device device);

  int major;
  int minor;
  int processors;
  int registers_per_processor;
  int threads_per_processor;
};

// A kernel on one GPU. It stays loaded for the life of the process. Thread-safe.
class GpuFunction {
 public:
  // `code` is a cubin or PTX. Each block has that many threads, and that much dynamic shared memory.
  GpuFunction(const std::string& code, const char* name, unsigned threads, unsigned shared_bytes,
              c10::Device device);
  // On the device's current stream.
  void launch(std::array<unsigned, 3> blocks, void** arguments) const;

 private:
  c10::Device device_;
  unsigned threads_;
  unsigned shared_bytes_;
  void* function_ = nullptr;
};

}  // namespace anypu::cuda_driver
