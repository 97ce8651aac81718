#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/ivalue.h>

namespace anypu::npu {

// A function that Inductor generated, behind an entry point that takes its arguments as an array of words.
class CompiledKernel {
 public:
  // `written` says, for each argument that is a tensor, whether the kernel writes it.
  CompiledKernel(const std::string& name, uintptr_t entry, std::vector<bool> written);

  // Queues it on the current stream, or runs it at once if no tensor is on the device.
  // The arguments are tensors, integers and doubles.
  void operator()(c10::ArrayRef<c10::IValue> arguments) const;

 private:
  const char* name_;
  void (*entry_)(const uint64_t*);
  std::vector<bool> written_;
};

}  // namespace anypu::npu
