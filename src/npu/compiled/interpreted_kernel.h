#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "npu/compiled/kernel_memory.h"
#include "runtime/streams/stream.h"

namespace anypu::npu {

// Note [Interpreted kernels]: only a run shows what a user's Triton kernel touches. So a launch declares that
// it may update every argument, which is all that a failure needs to know. The sanitizer needs the truth:
//  - The host drains the stream and runs the kernel at the call, which gives the program no order. The
//    sanitizer then learns the exact bytes, those behind a table of addresses too.
//  - A capture runs nothing. It declares as written what the kernel's latest run wrote, with unknown bytes.
//    So does a launch behind an open wait, and one on pinned memory, whose transfers must be settled first.
class InterpretedKernel {
 public:
  // Runs all of the grid's programs. A graph calls it once for each replay.
  using Programs = std::function<void(KernelMemory& memory)>;
  using Tensors = std::vector<std::pair<std::string, at::Tensor>>;

  explicit InterpretedKernel(const std::string& name);

  // Queues the programs on the current stream. They know the tensors by address and by index in this list.
  // Call it from one thread at a time, as the GIL sees to.
  void launch(const Tensors& tensors, Programs programs, bool is_tiny);

 private:
  enum class FollowsNumbers { kUnknown, kNo, kYes };

  Reach reach_of(const Tensors& tensors, const runtime::Stream& stream) const;
  void run_for_sanitizer(const Tensors& tensors, const Reach& reach, const Programs& programs,
                         const runtime::Stream& stream);

  const char* name_;
  // Listing the live blocks is too slow for kernels that have never needed them. Queued work shares this.
  std::shared_ptr<std::atomic<FollowsNumbers>> follows_numbers_;
  // The names of arguments.
  std::vector<const char*> latest_written_;
};

}  // namespace anypu::npu
