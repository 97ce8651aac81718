#pragma once

#include <memory>

#include "npu/executors/cuda/executor.h"
#include "npu/executors/dry/executor.h"
#include "npu/executors/host/executor.h"
#include "runtime/settings/settings.h"

namespace anypu::npu {

// Changes nothing yet. Throws if the machine lacks what the executor needs.
inline std::unique_ptr<Executor> choose_executor(const runtime::Settings& settings) {
  if (settings.dry_run) return std::make_unique<DryExecutor>();
  if (settings.on_gpu) return std::make_unique<gpu::CudaExecutor>();
  return std::make_unique<HostExecutor>();
}

}  // namespace anypu::npu
