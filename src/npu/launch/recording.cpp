#include "npu/launch/recording.h"

#include <algorithm>

#include <ATen/core/Tensor.h>
#include <c10/util/ScopeExit.h>

#include "npu/errors.h"
#include "npu/kernels/alias.h"
#include "npu/launch/observer.h"
#include "npu/launch/shared_scope.h"
#include "runtime/sanitizer/capture_order.h"
#include "runtime/streams/spoiled_memory.h"

namespace anypu::npu {
namespace {

std::shared_ptr<runtime::OrderObserver> capture_order_if_sanitizing() {
  runtime::Sanitizer* sanitizer = runtime::Runtime::sanitizer();
  return sanitizer != nullptr ? std::make_shared<runtime::CaptureOrder>(*sanitizer) : nullptr;
}

template <typename Value>
void add_once(std::vector<Value>& values, const Value& value) {
  if (std::ranges::count(values, value) == 0) values.push_back(value);
}

}  // namespace

class Recording::Replay final : public Work {
 public:
  void execute(RandomDraw /*numbers*/) override {
    const std::lock_guard lock(*running);
    for (const auto& [range, numbers] : draws) CapturedRange::tie(range, numbers);
    std::shared_ptr<runtime::Failure> failure = runtime::pending_failure();
    const KernelScope scope;
    const auto leave = c10::make_scope_exit([] { work_in_shared_scope = nullptr; });
    for (const Node& node : *nodes) {
      if (node.condition && !node.condition->holds()) continue;
      const std::shared_ptr<Work> replaceable = node.slot ? current(*node.slot) : nullptr;
      Work& work = node.slot ? *replaceable : *node.work;
      work_in_shared_scope = &work;
      if (sets_flags) node.flags.apply();
      if (auto failed = runtime::attempt(work, failure)) failure = std::move(failed);
    }
    if (failure) throw runtime::InnerFailure(std::move(failure));
  }
  void cancel(const std::string& why) override {
    for (const Node& node : *nodes) (node.slot ? current(*node.slot) : node.work)->cancel(why);
  }
  std::unique_ptr<Work> move_to_heap() override { return std::make_unique<Replay>(std::move(*this)); }

  std::shared_ptr<const std::vector<Node>> nodes;
  std::shared_ptr<std::mutex> running;
  std::vector<std::pair<uint64_t, RandomDraw>> draws;
  bool sets_flags = false;

 private:
  static std::shared_ptr<Work> current(Slot& slot) {
    const std::lock_guard lock(slot.mutex);
    return slot.current;
  }
};

Recording::KeptAccess::KeptAccess(const Access& access)
    : access(access), sizes(access.sizes), strides(access.strides) {
  if (access.selection != nullptr) selection = *access.selection;
}

Access Recording::KeptAccess::view() const {
  return {access.first,    access.item_size, sizes,
          strides,         access.mode,      access.allocation,
          access.argument, access.dtype,     selection ? &selection : nullptr};
}

Recording::Recording(runtime::PoolId pool) : Capture(pool, capture_order_if_sanitizing()) {}

void Recording::add(const runtime::Stream& stream, const Launch& launch, std::unique_ptr<Work> work) {
  work->touches();
  const std::lock_guard lock(recording_mutex_);
  TORCH_CHECK(!open_condition_ || !launch.draw,
              "RNG within data-dependent conditional nodes is not supported",
              pta_error(ErrorCode::kNotSupported));
  // Its group would count on it in every replay.
  TORCH_CHECK(!open_condition_ || !launch.replay, launch.name,
              " in a conditional node is not supported by anypu", pta_error(ErrorCode::kNotSupported));
  may_block_ |= work->may_block;
  waits_for_caller_ |= launch.waits_for_caller;
  if (const auto group = open_groups_.find(&stream); group != open_groups_.end())
    group->second.push_back(nodes_->size());
  nodes_->push_back({std::move(work), GlobalFlags::current(), nullptr, open_condition_});
  accesses_.emplace_back(launch.accesses.begin(), launch.accesses.end());
  add_once(distinct_flags_, nodes_->back().flags);
  if (launch.replay) add_once(hooks_, launch.replay);
}

RandomDraw Recording::draw_from(const at::Generator& generator) {
  const RandomDraw draw = npu::draw_from(generator, this);
  std::optional<CapturedRange> range = CapturedRange::of(generator, *this, draw);
  if (!range) return draw;
  const std::lock_guard lock(recording_mutex_);
  const auto known = std::ranges::find(ranges_, range->id(), &CapturedRange::id);
  (known != ranges_.end() ? *known : ranges_.emplace_back(*std::move(range))).extend_to(draw);
  return draw;
}

void Recording::finish() {
  end();
  for (CapturedRange& range : ranges_) range.close();
}

// A card would fault. Memory that is freed but still cached is the program's own risk, as it is there.
void Recording::check_memory_is_mapped() {
  int64_t returned = 0;
  for (int index = 0; index < runtime::Runtime::device_count(); ++index)
    returned += runtime_device(index).allocator().segments_returned();
  if (returned == segments_returned_) return;
  const auto is_mapped = [](const runtime::Touch& touch) {
    return runtime_device(touch.allocation.device).allocator().owns(touch.begin, touch.end - touch.begin);
  };
  for (const Node& node : *nodes_) {
    if (std::ranges::all_of(node.latest().touches(), is_mapped)) continue;
    const char* const name = node.latest().name;
    FunctionWork refuse([name] {
      TORCH_CHECK(false, "This graph cannot be replayed: its ", name,
                  " uses a tensor that has been freed, and the cache has been emptied since. Keep "
                  "a graph's inputs alive for as long as the graph.",
                  pta_error(ErrorCode::kPointer));
    });
    if (!node.slot || !waits_for_caller_) return refuse.execute({});
    // An update may yet bring other tensors, so only a replay that gets there without one fails.
    refuse.name = name;
    const std::shared_ptr<Work> old = std::exchange(node.slot->latest, refuse.move_to_heap());
    const std::lock_guard lock(node.slot->mutex);
    if (node.slot->current == old) node.slot->current = node.slot->latest;
  }
  segments_returned_ = returned;
}

void Recording::replay(const runtime::Stream& stream) {
  TORCH_CHECK(stream.capture() == nullptr, "A graph cannot be replayed inside a capture",
              pta_error(ErrorCode::kNotSupported));
  check_memory_is_mapped();
  Replay work;
  work.nodes = nodes_;
  work.running = running_;
  work.may_block = may_block_;
  for (const CapturedRange& range : ranges_) work.draws.emplace_back(range.id(), range.take_numbers());

  // See Note [Global flags].
  const GlobalFlags flags = GlobalFlags::current();
  // The host may have to end one of the graph's waits, and so cannot wait for the graph.
  const bool sets_flags =
      !waits_for_caller_ && std::ranges::count(distinct_flags_, flags) < std::ssize(distinct_flags_);
  work.sets_flags = sets_flags;
  if (sets_flags) runtime::Runtime::drain();
  const auto restore_flags = c10::make_scope_exit([&] {
    if (sets_flags) flags.apply();
  });

  std::vector<Access> accesses;
  for (size_t node = 0; LaunchObserver::any_active() && node < accesses_.size(); ++node) {
    for (const KeptAccess& kept : accesses_[node]) accesses.push_back(kept.view());
  }
  for (const auto& hook : hooks_) hook->before(stream);
  launch(stream, {.name = "graph replay",
                  .kind = LaunchKind::kReplay,
                  .accesses = accesses,
                  .work = std::move(work),
                  .waits_for_caller = waits_for_caller_});
  for (const auto& hook : hooks_) hook->after(stream);
  if (sets_flags) stream.drain();
}

std::vector<const char*> Recording::names() const {
  std::vector<const char*> names;
  names.reserve(nodes_->size());
  for (const Node& node : *nodes_) names.push_back(node.latest().name);
  return names;
}

void Recording::rebind(size_t index, const std::string& argument, const c10::IValue& value) {
  TORCH_CHECK_INDEX(index < nodes_->size(), "The graph has ", nodes_->size(), " launches, and none at ",
                    index);
  TORCH_CHECK(!(*nodes_)[index].slot, "A launch of a task group changes only through an update of the group");
  const Work& old = *(*nodes_)[index].work;
  std::vector<KeptAccess> kept = accesses_[index];
  const auto is_named = [&](const KeptAccess& one) {
    return one.access.argument != nullptr && one.access.argument == argument;
  };
  if (const auto replaced = std::ranges::find_if(kept, is_named); replaced != kept.end()) {
    TORCH_CHECK(
        value.isTensor() && value.toTensor().is_privateuseone() && std::ranges::count_if(kept, is_named) == 1,
        old.name, ": '", argument, "' can only be changed from one npu tensor to another",
        pta_error(ErrorCode::kParam));
    const at::Tensor& tensor = value.toTensor();
    TORCH_CHECK(tensor.sizes() == replaced->sizes && tensor.strides() == replaced->strides, old.name, ": '",
                argument, "' must keep its sizes ", c10::IntArrayRef(replaced->sizes), " and strides ",
                c10::IntArrayRef(replaced->strides), pta_error(ErrorCode::kParam));
    const KeptAccess fresh(Access::of(tensor, replaced->access.mode, replaced->access.argument));
    TORCH_CHECK(replaced->access.allocation.number == 0 ||
                    tensor.device().index() == replaced->access.allocation.device,
                old.name, ": '", argument, "' must stay on ", npu_device(replaced->access.allocation.device),
                pta_error(ErrorCode::kParam));
    auto selection = std::move(replaced->selection);
    *replaced = fresh;
    replaced->selection = std::move(selection);
  }

  std::shared_ptr<Work> work = old.rebound(argument, value);
  std::vector<Access> accesses;
  accesses.reserve(kept.size());
  for (const KeptAccess& one : kept) accesses.push_back(one.view());
  work->name = old.name;
  work->may_block = old.may_block;
  work->stops_at_failure = old.stops_at_failure;
  work->describe(accesses, old.draw());
  work->touches();

  nodes_ = std::make_shared<std::vector<Node>>(*nodes_);
  (*nodes_)[index].work = std::move(work);
  accesses_[index] = std::move(kept);
  segments_returned_ = -1;
}

bool Recording::open_group(const runtime::Stream& stream) {
  const std::lock_guard lock(recording_mutex_);
  return open_groups_.try_emplace(&stream).second;
}

std::optional<std::vector<size_t>> Recording::close_group(const runtime::Stream& stream) {
  const std::lock_guard lock(recording_mutex_);
  auto group = open_groups_.extract(&stream);
  if (group.empty()) return std::nullopt;
  for (const size_t place : group.mapped()) {
    Node& node = (*nodes_)[place];
    node.slot = std::make_shared<Slot>();
    node.slot->current = node.slot->latest = std::move(node.work);
  }
  return std::move(group.mapped());
}

void Recording::open_condition(std::shared_ptr<const bool> flag) {
  const std::lock_guard lock(recording_mutex_);
  open_condition_ = std::make_shared<Condition>(Condition{std::move(flag), open_condition_});
}

bool Recording::close_condition() {
  const std::lock_guard lock(recording_mutex_);
  if (!open_condition_) return false;
  open_condition_ = std::shared_ptr(open_condition_->outer);
  return true;
}

void Recording::replace(const std::vector<size_t>& places, Recording& other, const runtime::Stream& stream) {
  TORCH_CHECK(other.ranges_.empty(), "An update of a task group cannot draw random numbers",
              pta_error(ErrorCode::kNotSupported));
  std::vector<std::pair<std::shared_ptr<Slot>, std::shared_ptr<Work>>> changes;
  for (size_t index = 0; index < places.size(); ++index) {
    const std::shared_ptr<Slot>& slot = (*nodes_)[places[index]].slot;
    slot->latest = (*other.nodes_)[index].work;
    accesses_[places[index]] = std::move(other.accesses_[index]);
    changes.emplace_back(slot, slot->latest);
  }
  FunctionWork change([changes = std::move(changes)] {
    for (const auto& [slot, work] : changes) {
      // The old work may need an interpreter's lock to be destroyed, so it outlives this one.
      std::shared_ptr<Work> old = work;
      const std::lock_guard lock(slot->mutex);
      slot->current.swap(old);
    }
  });
  launch(stream, {.name = "graph task update", .kind = LaunchKind::kSignal, .work = std::move(change)});
}

}  // namespace anypu::npu
