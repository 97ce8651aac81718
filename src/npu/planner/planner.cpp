#include "npu/planner/planner.h"

#include <c10/util/ScopeExit.h>

#include "npu/launch/launch.h"

namespace anypu::npu {
namespace {

constinit thread_local bool in_shape_function = false;

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

Planned observe(const Invocation& invocation, RandomDraw draw, std::optional<ScratchFill> scratch_fill) {
  const auto plan = std::make_shared<Plan>(invocation);
  KernelCall call(plan, invocation, draw);
  const KernelScope scope(/*inference=*/invocation.info.built_in);
  if (scratch_fill) call.use_scratch(*scratch_fill);

  Lending lending;
  lending.limit_to_device(invocation.device);
  KernelResults results = call.run_kernel();
  for (size_t i = 0; i < plan->slots.size(); ++i) {
    Plan::Slot& slot = plan->slots[i];
    const at::Tensor& after = results.operands[i];
    slot.resized =
        slot.written && (after.sizes() != slot.layout.sizes || after.strides() != slot.layout.strides ||
                         after.is_conj() != slot.layout.conj);
    slot.flips_conj = slot.written && after.is_conj() != slot.layout.conj;
    if (slot.resized) slot.layout = Layout::of(after);
  }
  plan->add_results(results.values);
  const auto outputs = plan->outputs_among(results.values);
  for (size_t i = 0; i < outputs.size(); ++i)
    plan->ordinals[i] = lending.ordinal_of(outputs[i].storage().data());
  if (scratch_fill) return {plan};
  return {plan, std::move(results)};
}

std::vector<ScratchFill> fills_for(const OperatorInfo& info) {
  if (!on_gpu()) return {ScratchFill::kZeros, ScratchFill::kOnes, ScratchFill::kIdentity};
  // An assertion in a GPU kernel ends the process's use of the GPU, so the first try must not set one off.
  const bool counts_from_one =
      std::ranges::any_of(info.schema.arguments(),
                          [](const c10::Argument& argument) { return argument.name().ends_with("pivots"); });
  const bool needs_ones = counts_from_one || info.name.find("assert_async") != std::string::npos;
  return {needs_ones ? ScratchFill::kOnes : ScratchFill::kHarmless, ScratchFill::kIdentity,
          ScratchFill::kOnes};
}

// Zeros are valid indices, ones are valid divisors, and the identity can be factorized. What fails on all
// three does not depend on values.
Planned plan_from_trial(const Invocation& invocation, RandomDraw draw, std::exception_ptr error) {
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  for (const ScratchFill fill : fills_for(invocation.info)) {
    try {
      Planned planned = observe(invocation, draw, fill);
      ++dispatch_counters().plans_from_trials;
      return planned;
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const std::exception&) {
      if (!error) error = std::current_exception();
    }
  }
  std::rethrow_exception(error);
}

Planned plan_from_kernel(const Invocation& invocation, const runtime::Stream& stream, RandomDraw draw) {
  Planned planned;
  std::exception_ptr error;
  const auto first_run = runtime::make_task([&] {
    try {
      planned = observe(invocation, draw, std::nullopt);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
  });
  if (may_run_unannounced(stream) && stream.queue().run_if_idle(*first_run) && !error) {
    ++dispatch_counters().plans_from_runs;
    return planned;
  }
  // If the values were at fault, the trial succeeds, and the launch fails on the stream as any later one
  // would.
  stream.queue().run_here(*runtime::make_task([&] { planned = plan_from_trial(invocation, draw, error); }));
  return planned;
}

// PyTorch's shape function is the part of a structured operator's composite kernel before its `out=` call.
torch::jit::Stack call_shape_function(const Invocation& invocation) {
  torch::jit::Stack stack = invocation.arguments.vec();
  const KernelScope scope;
  in_shape_function = true;
  const auto reset = c10::make_scope_exit([] { in_shape_function = false; });
  invocation.info.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, stack);
  return stack;
}

// Shapes alone do not show whether the kernel takes these dtypes, so a call of the same family must have run.
std::shared_ptr<const Plan> plan_from_shapes(const Invocation& invocation, const Plan& relative) {
  const auto plan = std::make_shared<Plan>(invocation);
  if (invocation.info.shape_rule != nullptr) {
    std::vector<Layout> known;
    known.reserve(relative.outputs.size());
    for (const Plan::Output& output : relative.outputs) known.push_back(output.layout);
    if (!invocation.info.shape_rule(invocation.arguments, known)) return nullptr;
    plan->results = relative.results;
    for (const Layout& layout : known) plan->outputs.push_back({layout, layout.span_bytes()});
    plan->ordinals = std::vector<std::atomic<int>>(known.size());
    plan->tiny = plan->is_tiny();
  } else {
    plan->add_results(call_shape_function(invocation));
  }
  for (size_t i = 0; i < plan->ordinals.size(); ++i) plan->ordinals[i] = relative.ordinals.at(i).load();
  ++dispatch_counters().plans_from_shapes;
  return plan;
}

}  // namespace

Planned make_plan(const Invocation& invocation, const runtime::Stream& stream, RandomDraw draw) {
  const bool has_shapes = invocation.info.has_shape_function || invocation.info.shape_rule != nullptr;
  const Signature family = has_shapes ? invocation.family() : Signature();
  const auto relative = has_shapes ? find_plan(family) : nullptr;

  Planned planned{relative ? plan_from_shapes(invocation, *relative) : nullptr};
  if (!planned.plan) planned = plan_from_kernel(invocation, stream, draw);
  keep_plan(invocation.signature(), planned.plan);
  if (has_shapes) keep_plan(family, planned.plan);
  return planned;
}

Planned run_and_describe(const Invocation& invocation, RandomDraw draw) {
  return observe(invocation, draw, std::nullopt);
}

bool computing_shapes() { return in_shape_function; }

}  // namespace anypu::npu
