#pragma once

#include "npu/planner/kernel_call.h"
#include "runtime/streams/stream.h"

namespace anypu::npu {

struct Planned {
  std::shared_ptr<const Plan> plan;
  // Present if the kernel has really run, so that only its results remain to be delivered.
  std::optional<KernelResults> results;
};

// Makes and caches the plan for a new signature, or throws the call's shape or dtype error. It never waits
// for the stream: it asks a shape function, or runs the kernel if the stream is idle, or tries it on scratch
// memory.
Planned make_plan(const Invocation& invocation, const runtime::Stream& stream, RandomDraw draw);

// Runs the kernel now, on the real operands, and describes what it did. The stream must have finished its
// work.
Planned run_and_describe(const Invocation& invocation, RandomDraw draw);

// True while a shape function runs on this thread. Tensors then get no memory, and operators do nothing.
bool computing_shapes();

}  // namespace anypu::npu
