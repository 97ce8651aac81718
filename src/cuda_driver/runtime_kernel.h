#pragma once

#include <cstdint>
#include <string>

#include "cuda_driver/devices.h"
#include "cuda_driver/gpu_function.h"

namespace anypu::cuda_driver {

// CUDA C++ that is compiled on first use by the NVRTC that PyTorch brings, so installing needs no CUDA
// toolkit. It stays loaded for the life of the process. Thread-safe.
class RuntimeKernel {
 public:
  // False where PyTorch drives something other than an NVIDIA GPU as "cuda".
  static bool is_supported();

  // The source defines `extern "C" __global__ void run(...)`, which must loop over its grid.
  RuntimeKernel(const std::string& source, c10::Device device);
  // On the device's current stream, with a thread for each piece of work until the GPU is full.
  void launch(int64_t pieces, void** arguments) const;

 private:
  GpuTraits traits_;
  GpuFunction function_;
};

}  // namespace anypu::cuda_driver
