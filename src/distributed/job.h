#pragma once

#include <functional>

#include <c10/util/SmallVector.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "collectives/communicator.h"
#include "distributed/rules.h"
#include "distributed/staging.h"
#include "npu/launch/access.h"

namespace anypu::distributed {

// The part of a c10d call that runs later, on any thread. It holds no npu tensor.
struct Routine {
  void run(collectives::Communicator& communicator) const;

  c10::SmallVector<std::function<void(collectives::Communicator&)>, 1> collectives;
  Staging staging;
  collectives::Timeout timeout{};
};

// One c10d call in the engine's terms: the tensors that it uses, and what to do with their memory.
class Job {
 public:
  struct Use {
    at::Tensor tensor;
    bool reads;
    bool writes;
  };

  Job(const char* name, c10d::OpType type, StagingBuffers* buffers)
      : name(name), type(type), buffers_(buffers) {}

  // Each declares a use, and gives the tensor's elements in row-major order.
  collectives::Block read(const at::Tensor& tensor) { return use(tensor, true, false); }
  collectives::Block write(const at::Tensor& tensor) { return use(tensor, false, true); }
  collectives::Block update(const at::Tensor& tensor) { return use(tensor, true, true); }

  // For a job on the npu device.
  npu::Accesses accesses() const;

  const char* name;
  c10d::OpType type;
  // The root of a broadcast or a scatter, or the other end of a transfer.
  int peer = -1;
  c10::SmallVector<Use, 2> uses;
  // What the call's Work and Future give.
  std::vector<at::Tensor> results;
  Routine routine;
  // The line of the call, if a finding may come later.
  const char* line = nullptr;

 private:
  collectives::Block use(const at::Tensor& tensor, bool reads, bool writes);

  StagingBuffers* buffers_;
};

}  // namespace anypu::distributed
