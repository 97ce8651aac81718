#pragma once

#include "npu/planner/plan.h"

namespace anypu::npu {

// For a dry run. Null if the call is small enough to be planned by its kernel, or nothing else can plan it.
std::shared_ptr<const Plan> plan_if_large(const Invocation& invocation);

// For a call whose results' shapes depend on values, once its stream has been waited for. A mask that is
// certain enough is counted, and otherwise the results are as large as they could be.
std::shared_ptr<const Plan> plan_without_values(const Invocation& invocation, bool counts_masks);

}  // namespace anypu::npu
