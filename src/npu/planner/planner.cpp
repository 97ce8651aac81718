#include "npu/planner/planner.h"

#include "npu/dry/footprint.h"
#include "npu/kernels/executor.h"
#include "npu/kernels/shapes_only.h"
#include "npu/planner/dry_plan.h"
#include "npu/planner/indexed_access.h"
#include "npu/planner/meta_plan.h"
#include "npu/planner/shape_rules.h"
#include "torch_compat/values.h"

namespace anypu::npu {
namespace {

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

Planned observe(const Invocation& invocation, RandomDraw draw, std::optional<ScratchFill> scratch_fill) {
  const auto plan = std::make_shared<Plan>(invocation);
  KernelCall call(plan, invocation);
  const KernelScope scope(/*inference=*/invocation.info.built_in);
  if (scratch_fill) call.use_scratch(*scratch_fill);

  Lending lending;
  lending.limit_to_device(invocation.device);
  KernelResults results = call.run_kernel(draw);
  plan->note_changes(results.operands);
  plan->add_results(results.values);
  const auto outputs = plan->outputs_among(results.values);
  for (size_t i = 0; i < outputs.size(); ++i)
    plan->ordinals[i] = lending.ordinal_of(outputs[i].storage().data());
  if (scratch_fill) return {plan};
  return {plan, std::move(results)};
}

std::vector<ScratchFill> fills_for(const OperatorInfo& info) {
  if (executor().abilities.survives_bad_values)
    return {ScratchFill::kZeros, ScratchFill::kOnes, ScratchFill::kIdentity};
  // An assertion in a GPU kernel ends the process's use of the GPU, so the first try must not set one off.
  const bool counts_from_one =
      std::ranges::any_of(info.schema.arguments(),
                          [](const c10::Argument& argument) { return argument.name().ends_with("pivots"); });
  const bool needs_ones = counts_from_one || info.name.find("assert_async") != std::string::npos;
  return {needs_ones ? ScratchFill::kOnes : ScratchFill::kHarmless, ScratchFill::kIdentity,
          ScratchFill::kOnes};
}

// Zeros are valid indices, ones are valid divisors, and the identity can be factorized. Null if all of them
// fail. A trial touches no device memory, so it is no launch.
std::shared_ptr<const Plan> plan_from_trial(const Invocation& invocation, const runtime::Stream& stream,
                                            std::exception_ptr& error) {
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  std::shared_ptr<const Plan> plan;
  for (const ScratchFill fill : fills_for(invocation.info)) {
    try {
      stream.queue().run_here(*runtime::make_task([&] { plan = observe(invocation, {}, fill).plan; }));
      ++dispatch_counters().plans_from_trials;
      return plan;
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error& failure) {
      if (torch_compat::is_not_implemented(failure)) throw;
      if (!error) error = std::current_exception();
    } catch (const std::exception&) {
      if (!error) error = std::current_exception();
    }
  }
  return nullptr;
}

// A dry run's operands may have no values, or made-up ones. The result has no plan unless the kernel has run.
Planned observe_if_possible(const Invocation& invocation, RandomDraw numbers, const Footprint& footprint) {
  if (!footprint.holds_values() || footprint.certainty_of_masks() == Certainty::kUnknown) return {};
  const Certainty certainty = footprint.certainty();
  try {
    Planned planned = observe(invocation, numbers, std::nullopt);
    footprint.note_computed(certainty);
    return planned;
  } catch (const std::exception&) {
    if (certainty == Certainty::kKnown) throw;
    return {};
  }
}

// Runs the kernel on the real operands, on this thread, and describes what it did.
Planned run_and_describe(const Invocation& invocation, const runtime::Stream& stream, LaunchKind kind,
                         Timing timing, std::exception_ptr* error = nullptr) {
  Planned planned;
  Accesses accesses = invocation.accesses();
  std::optional<Footprint> dry;
  if (is_dry_run()) dry.emplace(invocation.info.name.c_str(), accesses, kind == LaunchKind::kHostRead);
  FunctionWork work([&](RandomDraw numbers) {
    try {
      planned =
          dry ? observe_if_possible(invocation, numbers, *dry) : observe(invocation, numbers, std::nullopt);
    } catch (const std::exception&) {
      if (error == nullptr) throw;
      *error = std::current_exception();
    }
  });
  const IndexedAccess indexed(invocation, stream, accesses);
  launch(stream, {.name = invocation.info.name.c_str(),
                  .kind = kind,
                  .accesses = accesses,
                  .draw = invocation.draw(),
                  .work = std::move(work),
                  .timing = timing,
                  .is_counted = false,
                  .minds_values = true});
  if (!dry || planned.plan || timing == Timing::kAtOnceOrNever) return planned;
  const bool counts_masks = dry->certainty_of_masks() != Certainty::kUnknown;
  dry->list_read();
  return {plan_without_values(invocation, counts_masks)};
}

Planned run_after_draining(const Invocation& invocation, const runtime::Stream& stream) {
  return run_and_describe(invocation, stream, LaunchKind::kKernel, Timing::kAfterDraining);
}

// PyTorch's shape function is the part of a structured operator's composite kernel before its `out=` call.
torch::jit::Stack call_shape_function(const Invocation& invocation) {
  torch::jit::Stack stack = invocation.arguments.vec();
  const KernelScope scope;
  const ShapesOnly shapes_only;
  invocation.info.op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, stack);
  return stack;
}

// Shapes alone do not show whether the kernel takes these dtypes, so a call of the same family must have run.
std::shared_ptr<const Plan> plan_from_shapes(const Invocation& invocation, const Plan& relative) {
  const auto plan = std::make_shared<Plan>(invocation);
  if (const ShapeRule rule = find_shape_rule(invocation.info.name)) {
    std::vector<TensorLayout> known;
    known.reserve(relative.outputs.size());
    for (const Plan::Output& output : relative.outputs) known.push_back(output.layout);
    if (!rule(invocation.arguments, known)) return nullptr;
    plan->results = relative.results;
    for (const TensorLayout& layout : known) plan->outputs.push_back({layout, layout.span_bytes()});
    plan->ordinals = std::vector<std::atomic<int>>(known.size());
    plan->tiny = plan->is_tiny();
  } else {
    plan->add_results(call_shape_function(invocation));
  }
  for (size_t i = 0; i < plan->ordinals.size(); ++i) plan->ordinals[i] = relative.ordinals.at(i).load();
  ++dispatch_counters().plans_from_shapes;
  return plan;
}

// An optimizer's step updates lists in place, so there is nothing about it to learn but its errors.
bool only_updates_lists(const OperatorInfo& info) {
  return info.schema.returns().empty() && info.schema.name().ends_with('_') &&
         (info.is_foreach || info.name.starts_with("aten::_fused_"));
}

// Whether the kernel could refuse every fill and yet take the real values. A structured kernel checks only
// indices.
bool values_may_matter(const Invocation& invocation) {
  return std::ranges::any_of(invocation.operands, [&](const Operand& operand) {
    if (operand.on_host || invocation.info.arguments[operand.argument].overwritten) return false;
    return !invocation.info.has_shape_function ||
           at::isIntegralType(operand.tensor->scalar_type(), /*includeBool=*/true);
  });
}

Planned plan_from_kernel(const Invocation& invocation, const runtime::Stream& stream) {
  std::exception_ptr error;
  Planned planned = run_and_describe(invocation, stream, LaunchKind::kKernel, Timing::kAtOnceOrNever, &error);
  if (planned.plan) {
    ++dispatch_counters().plans_from_runs;
    return planned;
  }
  if (!error && !executor().abilities.has_room_for_trials && only_updates_lists(invocation.info)) {
    const auto plan = std::make_shared<Plan>(invocation);
    plan->add_results({});
    return {plan};
  }
  // If the values were at fault, the trial succeeds, and the launch fails on the stream as any later one
  // would.
  const bool real_values_failed = error != nullptr;
  if (auto plan = plan_from_trial(invocation, stream, error)) return {std::move(plan)};
  if (real_values_failed || !values_may_matter(invocation)) std::rethrow_exception(error);

  // Either the call is wrong, or its operands constrain each other in a way that no fill satisfies.
  if (invocation.info.has_shape_function) call_shape_function(invocation);
  if (stream.capture() == nullptr) return run_after_draining(invocation, stream);
  try {
    std::rethrow_exception(error);
  } catch (c10::Error& refusal) {
    refusal.add_context(
        "That was with made-up values, since a capture has no real ones. If the call is valid, run it once "
        "before the capture.");
    throw;
  }
}

Planned make_plan(const Invocation& invocation, const runtime::Stream& stream) {
  const bool has_shapes =
      invocation.info.has_shape_function || find_shape_rule(invocation.info.name) != nullptr;
  const Signature family = has_shapes ? invocation.family() : Signature();
  const auto relative = has_shapes ? find_plan(family) : nullptr;

  Planned planned{relative ? plan_from_shapes(invocation, *relative) : nullptr};
  if (!planned.plan && is_dry_run()) planned.plan = plan_if_large(invocation);
  if (!planned.plan) planned = plan_from_kernel(invocation, stream);
  audit_meta_plan(invocation, *planned.plan);
  keep_plan(invocation.signature(), planned.plan);
  if (has_shapes && !planned.plan->runs_on_caller) keep_plan(family, planned.plan);
  return planned;
}

// A call that is wrong on any device gets PyTorch's own error, as the vendor's wrappers give it.
Planned plan_if_pytorch_can(const Invocation& invocation, const runtime::Stream& stream,
                            const Verdict& verdict) {
  try {
    return make_plan(invocation, stream);
  } catch (const c10::Error& failure) {
    if (torch_compat::is_not_implemented(failure))
      verdict.deliver(invocation.info.schema, invocation.arguments);
    throw;
  }
}

}  // namespace

Planned plan_for(const Invocation& invocation, const runtime::Stream& stream) {
  const OperatorInfo& info = invocation.info;
  const bool waits = info.waits_for_stream(invocation.arguments);
  Planned planned{waits ? nullptr : find_plan(invocation.signature())};
  // Before the kernel can change an argument, which planning may let it do.
  if (planned.plan) {
    planned.plan->verdict.deliver(info.schema, invocation.arguments);
  } else if (const Verdict verdict(info, invocation.arguments); !verdict.is_clean()) {
    if (!waits && !info.schema.is_mutable()) planned = plan_if_pytorch_can(invocation, stream, verdict);
    verdict.deliver(info.schema, invocation.arguments);
  }
  if (waits) return run_and_describe(invocation, stream, LaunchKind::kHostRead, Timing::kInStreamOrder);
  if (!planned.plan) planned = make_plan(invocation, stream);
  if (planned.plan->runs_on_caller && !planned.results) return run_after_draining(invocation, stream);
  return planned;
}

}  // namespace anypu::npu
