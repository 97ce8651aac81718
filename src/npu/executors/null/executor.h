#pragma once

#include "npu/executors/host/executor.h"

namespace anypu::npu {

// Plans, allocates, copies and orders as the host's does, and runs no kernel, so its tensors' values mean
// nothing. It shows that nothing above the executor depends on a kernel having run. Tests choose it with
// _ANYPU_NULL_EXECUTOR=1.
class NullExecutor final : public HostExecutor {
 public:
  NullExecutor() : HostExecutor(/*runs_kernels=*/false) {}
};

}  // namespace anypu::npu
