#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <ATen/core/ivalue.h>

namespace anypu::npu {

// A function that Inductor generated. `written` says, for each argument that is a tensor, whether it writes
// it.
class CompiledKernel {
 public:
  // C++, behind an entry point that takes the arguments as an array of words.
  static CompiledKernel for_host(const std::string& name, uintptr_t entry, std::vector<bool> written);
  // A cubin of Triton's. Its first three arguments are the grid, and a narrow one lies in a word's low bytes.
  static CompiledKernel for_gpu(const std::string& name, std::string code, unsigned threads,
                                unsigned shared_bytes, std::vector<bool> written);

  // Queues it on the current stream, or runs it at once if no tensor is on the device.
  // The arguments are tensors, integers and doubles.
  void operator()(c10::ArrayRef<c10::IValue> arguments) const;

 private:
  using Entry = std::function<void(std::span<uint64_t> words)>;

  CompiledKernel(const std::string& name, Entry entry, bool needs_gpu, std::vector<bool> written);

  const char* name_;
  // Queued work may outlive this object.
  std::shared_ptr<const Entry> entry_;
  bool needs_gpu_;
  std::vector<bool> written_;
};

}  // namespace anypu::npu
