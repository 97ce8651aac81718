#pragma once

#include <map>
#include <string>

#include <c10/util/FunctionRef.h>

#include "npu/planner/plan.h"

namespace anypu::npu {

// The plan that the operator's Meta kernel gives, which takes no memory and no arithmetic. Null if it has
// none, or if that needs values. Throws the call's shape error. Most Meta kernels are Python, and some lay
// their results out as CUDA's kernels do, so an executor that can run the real kernel does not use them.
std::shared_ptr<const Plan> plan_from_meta(const Invocation& invocation);
// The same with another function, which replaces the Meta tensors on the stack with the results.
std::shared_ptr<const Plan> plan_from_meta(const Invocation& invocation,
                                           c10::function_ref<void(torch::jit::Stack&)> kernel);

// For tests. While auditing is on, each new plan is compared with the Meta kernel's. Thread-safe.
struct MetaAudit {
  int64_t agreed = 0;
  int64_t unplanned = 0;
  // The first of each kind, by kind: "count", "dtype", "sizes", "strides" or "error".
  std::map<std::string, std::string> differences;
};
void audit_meta_plan(const Invocation& invocation, const Plan& real);
// Turns auditing on or off, and returns what it has found, by operator.
std::map<std::string, MetaAudit> restart_meta_audit(bool on);

}  // namespace anypu::npu
