#pragma once

#include "npu/dry/host_tensors.h"
#include "npu/dry/observer.h"
#include "npu/executors/host/executor.h"

namespace anypu::npu {

// The host's, but for small tensors only. See Note [Dry runs].
class DryExecutor final : public HostExecutor {
 public:
  DryExecutor() : HostExecutor(/*runs_kernels=*/false) {}

  void install() override {
    HostExecutor::install();
    leave_host_tensors_untouched();
    observe_dry_launches();
  }
};

}  // namespace anypu::npu
