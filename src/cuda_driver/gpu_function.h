#pragma once

#include <array>
#include <string>

#include <c10/core/Device.h>

#include "cuda_driver/functions.h"

namespace anypu::cuda_driver {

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
  Kernel function_ = nullptr;
};

}  // namespace anypu::cuda_driver
