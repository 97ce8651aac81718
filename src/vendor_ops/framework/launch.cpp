// Turns a call into one launch.

#include "npu/launch/launch.h"

#include <algorithm>

#include <ATen/MemoryOverlap.h>

#include "distributed/named_groups.h"
#include "npu/dry/observer.h"
#include "npu/findings/calls.h"
#include "npu/kernels/executor.h"
#include "npu/launch/selection.h"
#include "npu/rules/format_rules.h"
#include "vendor_ops/framework/limits.h"
#include "vendor_ops/framework/results.h"
#include "vendor_ops/framework/work.h"

namespace anypu::vendor_ops {
namespace {

using Mode = npu::Access::Mode;

Mode mode_of(Role role) {
  return role == Role::kWrite ? Mode::kWrite : is_written(role) ? Mode::kUpdate : Mode::kRead;
}

// What a call uses, for the sanitizer and the stream.
class Uses {
 public:
  Uses(const Call& call, c10::Device device) : call_(call), device_(device) {
    for (int index = 0; index < std::ssize(call.arguments); ++index) {
      for_each_tensor(call.arguments[index], [&](const Tensor& tensor) { add_argument(index, tensor); });
    }
  }

  void add_result(const Tensor& tensor) {
    accesses.push_back(npu::writes(tensor));
    elements += tensor.numel();
  }

  // Narrows the accesses of which indices pick a part, so that two streams may use other rows of one cache.
  void select_parts(const runtime::Stream& stream, const Call& aliased) {
    if (!call_.overload->definition.picks || !runtime::Runtime::settings().sanitize) return;
    const std::vector<Role>& roles = call_.overload->roles;
    Tensors indices;
    std::vector<size_t> places;
    for (size_t i = 0; i < roles.size(); ++i) {
      if (roles[i] != Role::kIndex && roles[i] != Role::kLengths) continue;
      const Tensor& index = read::tensor(call_, i);
      if (!index.defined() || is_on_host(roles[i], index)) continue;
      indices.push_back(index);
      places.push_back(i);
    }
    if (indices.empty()) return;
    const auto pick = [aliased, places](const Tensor& target, const Tensors& values) {
      Call on_host = aliased;
      for (size_t i = 0; i < places.size(); ++i) on_host.arguments[places[i]] = values[i];
      return on_host.overload->definition.picks(on_host, target);
    };
    selections_.reserve(accesses.size());
    for (npu::Access& access : accesses) {
      const int argument = access.argument == nullptr ? kNoArgument : call_.overload->find(access.argument);
      if (argument == kNoArgument || (roles[argument] != Role::kPart && roles[argument] != Role::kLookup))
        continue;
      access.selection = &selections_.emplace_back(
          npu::select_elements(stream, read::tensor(call_, argument), indices, pick));
    }
  }

  npu::Accesses accesses;
  int64_t elements = 0;

 private:
  void add_argument(int index, const Tensor& tensor) {
    const Overload& overload = *call_.overload;
    const Role role = overload.roles[index];
    if (is_on_host(role, tensor)) {
      ANYPU_EXPECT(tensor.is_cpu(), overload.name_of(index), " must be a CPU tensor, but is on ",
                   tensor.device());
      return;
    }
    ANYPU_EXPECT(tensor.device() == device_,
                 "Expected all tensors to be on the same device, but found at least two devices, ", device_,
                 " and ", tensor.device());
    npu::check_within_storage(tensor, overload.schema.name().c_str());
    if (is_written(role)) at::assert_no_internal_overlap(tensor);
    accesses.push_back(npu::Access::of(tensor, mode_of(role), overload.name_of(index).c_str()));
    elements += tensor.numel();
  }

  const Call& call_;
  c10::Device device_;
  std::vector<std::shared_ptr<runtime::Selection>> selections_;
};

void bump_versions(const Call& call) {
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    if (!is_written(call.overload->roles[i])) continue;
    for_each_tensor(call.arguments[i],
                    [](const Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); });
  }
}

// Null for an operator that does not communicate.
const std::string* group_of(const Call& call) {
  const std::vector<Role>& roles = call.overload->roles;
  const auto place = std::ranges::find(roles, Role::kGroup);
  if (place == roles.end()) return nullptr;
  const std::string& name = call.arguments[place - roles.begin()].toStringRef();
  ANYPU_EXPECT(distributed::has_group(name), "no group has the communicator '", name,
               "'. Pass what its back end's get_hccl_comm_name() returned");
  return &name;
}

std::optional<at::Generator> generator_of(const Call& call) {
  const int index = call.overload->find("generator");
  return index == kNoArgument ? std::nullopt : call.arguments[index].toOptional<at::Generator>();
}

void put_draw(Values& results, const Outputs& outputs, npu::RandomDraw draw) {
  for (size_t i = 0; i < results.size(); ++i) {
    if (outputs[i].kind == Output::Kind::kSeed) results[i] = static_cast<int64_t>(draw.seed);
    if (outputs[i].kind == Output::Kind::kOffset) results[i] = static_cast<int64_t>(draw.offset);
  }
}

}  // namespace

Values launch_call(const Call& call) {
  const Overload& overload = *call.overload;
  const Definition& definition = overload.definition;
  const c10::Device device = device_of(call);
  std::optional<Uses> uses;
  const std::string* group = nullptr;
  with_name_in_refusals(overload, [&] {
    uses.emplace(call, device);
    group = group_of(call);
  });
  const Outputs outputs = describe(call);
  check_limits(call);

  Values results = overload.fills_out() ? Values() : allocate(outputs, device);
  if (overload.only_allocates()) {
    npu::count_vendor_operator(overload.schema.name().c_str());
    return results;
  }
  for (const c10::IValue& result : results) {
    for_each_tensor(result, [&](const Tensor& tensor) { uses->add_result(tensor); });
  }
  // As on a card, it goes back to the allocator when the call returns, and only this stream can get it next.
  Tensor workspace;
  if (definition.workspace) {
    workspace = allocate({Output::tensor({definition.workspace(call)}, at::kByte)}, device)[0].toTensor();
    uses->add_result(workspace);
  }
  bump_versions(call);

  const runtime::Stream& stream = runtime::current_stream(device.index());
  OperatorWork work(call, outputs, results, workspace);
  uses->select_parts(stream, work.call());
  npu::Guess guess = npu::is_dry_run() ? npu::guess_for(overload.schema, call.arguments) : npu::Guess();
  if (npu::is_dry_run() && definition.indices) guess.write_indices = [work] { work.write_indices(); };
  npu::Launch launch{.name = overload.schema.name().c_str(),
                     .accesses = uses->accesses,
                     .work = std::move(work),
                     .tiny = npu::is_tiny(std::ssize(uses->accesses), uses->elements),
                     .is_counted = false};
  launch.guess = std::move(guess);
  if (definition.draws && definition.draws(call)) launch.draw = npu::Draw{generator_of(call)};
  if (std::ranges::count(overload.roles, Role::kPolled) > 0) {
    launch.tiny = false;
    launch.waits_for_caller = launch.work.may_block = true;
  }

  const auto join = [&](std::shared_ptr<collectives::Communicator> engine, collectives::Timeout timeout) {
    static_cast<OperatorWork&>(launch.work).join({std::move(engine), timeout});
  };
  const npu::RandomDraw draw = group == nullptr ? npu::launch(stream, launch)
                                                : distributed::launch_in_group(*group, stream, launch, join);
  npu::count_vendor_operator(launch.name);
  if (launch.draw) put_draw(results, outputs, draw);
  if (npu::formats_matter() && !results.empty() && results[0].isTensor())
    npu::give_format(results[0].toTensor(), npu::format_of_result(overload.schema, call.arguments));
  return results;
}

}  // namespace anypu::vendor_ops
