#pragma once

#include "npu/launch/launch.h"
#include "npu/planner/kernel_call.h"

namespace anypu::npu {

struct Planned {
  std::shared_ptr<const Plan> plan;
  // Present if the kernel has really run, so that only its results remain to be delivered.
  std::optional<KernelResults> results;
};

// Finds the call's plan, or makes and caches one, or throws the call's shape or dtype error. It waits for the
// stream only if the results depend on values, or if no made-up values satisfy the kernel.
Planned plan_for(const Invocation& invocation, const runtime::Stream& stream);

}  // namespace anypu::npu
