#include "distributed/npu_backend.h"

#include <ATen/ops/empty.h>

#include "distributed/dry_job.h"
#include "distributed/named_groups.h"
#include "distributed/registration.h"
#include "distributed/transfer_work.h"
#include "npu/findings/calls.h"
#include "npu/findings/findings.h"
#include "npu/findings/source_line.h"
#include "npu/kernels/executor.h"
#include "portable/dist/backend_registry.h"

namespace anypu::distributed {
namespace {

// Recording such a tensor on the caller's stream would protect all its later uses there as well. On a card
// only the collective's use is protected.
bool uses_memory_of_another_stream(const Job& job, const runtime::Stream& stream) {
  return std::ranges::any_of(job.uses, [&](const Job::Use& use) {
    const runtime::Block* block = npu::block_of(use.tensor.storage().data_ptr());
    return block != nullptr && block->stream != &stream;
  });
}

// The other ranks would otherwise wait for this one until their timeout.
template <typename Check>
auto fail_together(collectives::Communicator& communicator, Check check) {
  try {
    return check();
  } catch (const c10::Error& error) {
    communicator.group().report(error.msg());
    throw;
  }
}

Rules npu_rules(const char* name, chip::CollectiveRules chip::Chip::* limits) {
  TORCH_CHECK(runtime::Runtime::is_configured(), name, " needs the npu device, which is not switched on");
  return {name, npu::kNpu, npu::chip().*limits};
}

}  // namespace

void register_npu_backends() {
  portable::register_backend("hccl", npu::kNpu, [](const auto& store, int rank, int size, auto timeout) {
    return c10::make_intrusive<HcclBackend>(GroupSpec{store, rank, size, timeout}, HcclBackend::Options());
  });
  portable::register_backend("lccl", npu::kNpu, [](const auto& store, int rank, int size, auto timeout) {
    return c10::make_intrusive<LcclBackend>(GroupSpec{store, rank, size, timeout});
  });
}

const runtime::Stream& NpuBackend::callers_stream(const Job& job) {
  const c10::Device device =
      job.uses.empty() ? getBoundDeviceId().value_or(npu::kNpu) : job.uses[0].tensor.device();
  return runtime::current_stream(npu::index_or_current(device.index()));
}

const std::shared_ptr<Lane>& NpuBackend::lane_of(int device, Route route) {
  std::shared_ptr<Lane>& lane = lanes_[{device, route}];
  if (!lane) lane = std::make_shared<Lane>(device);
  return lane;
}

const runtime::Stream& NpuBackend::reveal_collective_stream(int device) {
  const std::lock_guard lock(lanes_mutex_);
  const runtime::Stream& stream = lane_of(npu::index_or_current(device), std::nullopt)->stream;
  is_lane_revealed_ = true;
  return stream;
}

const std::shared_ptr<Lane>& NpuBackend::lane_behind(const runtime::Stream& callers, Route route) {
  const std::shared_ptr<Lane>& lane = lane_of(callers.device(), route);
  lane->stream.wait_stream(callers);
  return lane;
}

void NpuBackend::open_link(collectives::Communicator& communicator, int device) {
  if ((linked_devices_ >> device & 1) != 0) return;
  if (npu::chip().is_card()) {
    check_settings();
    fail_together(communicator, [&] { links_.open_for_group(device); });
  }
  if (getSize() > 1) buffers_.open_group(device, buffer_megabytes());
  linked_devices_ |= 1U << device;
}

WorkPtr NpuBackend::run(CommunicatorPtr communicator, Job job, bool blocking) {
  const runtime::Stream& callers = callers_stream(job);
  if (c10d::isP2POp(job.type) && !is_coalescing()) {
    // Only a played rank's transfers come here.
    buffers_.open_pair(callers.device(), job.peer);
  } else if (job.type != c10d::OpType::BARRIER || linked_devices_ == 0) {
    // On a card, a barrier stays on the device that the group has used.
    open_link(*communicator, callers.device());
  }
  npu::count_collective(job.name);
  const std::lock_guard lock(lanes_mutex_);
  const bool stays = blocking && !is_lane_revealed_ && !uses_memory_of_another_stream(job, callers);
  const runtime::Stream& stream = stays ? callers : lane_behind(callers, std::nullopt)->stream;
  auto work = c10::make_intrusive<StreamWork>(communicator, job, stream);
  collectives_->before(stream);
  const auto launch = [&](auto routine) {
    auto run = [routine = std::move(routine)](collectives::Communicator& engine) { routine.run(engine); };
    launch_job(stream, job, GroupWork(std::move(communicator), std::move(run)), collectives_);
  };
  npu::is_dry_run() ? launch(DryJob(job)) : launch(std::move(job.routine));
  collectives_->after(stream);
  work->end_here(/*with_future=*/!blocking);
  if (blocking && !stays) callers.wait_stream(stream);
  return work;
}

WorkPtr NpuBackend::post(CommunicatorPtr communicator, Job job, collectives::Mailbox::Handle transfer) {
  const runtime::Stream& callers = callers_stream(job);
  const bool batched = is_coalescing();
  batched ? open_link(*communicator, callers.device()) : buffers_.open_pair(callers.device(), job.peer);
  if (npu::chip().is_card()) {
    transfer->set_note(fail_together(*communicator, [&] {
      return links_.take_turn(callers.device(), transfer->peer(), batched, callers.capture() != nullptr);
    }));
  }
  if (transfer->note() != 0 && job.type == c10d::OpType::RECV) job.line = npu::current_source_line().text;
  npu::count_collective(job.name);
  const std::lock_guard lock(lanes_mutex_);
  const auto& lane = lane_behind(callers, std::pair(job.type, transfer->peer()));
  // A card runs a batch of transfers on the stream of its collectives.
  if (batched) collectives_->before(lane->stream);
  return c10::make_intrusive<TransferWork>(std::move(communicator), std::move(job), lane,
                                           std::move(transfer));
}

npu::RandomDraw NpuBackend::launch_in_turn(
    const runtime::Stream& stream, npu::Launch& launch,
    c10::function_ref<void(CommunicatorPtr, collectives::Timeout)> join) {
  std::apply(join, start_without_job());
  launch.kind = npu::LaunchKind::kCollective;
  launch.tiny = false;
  launch.replay = collectives_;
  const std::lock_guard lock(lanes_mutex_);
  collectives_->before(stream);
  const npu::RandomDraw draw = npu::launch(stream, launch);
  collectives_->after(stream);
  return draw;
}

void NpuBackend::drain() {
  std::vector<std::shared_ptr<const runtime::Event>> ends;
  {
    const std::lock_guard lock(lanes_mutex_);
    if (auto end = collectives_->latest_end()) ends.push_back(std::move(end));
    for (const auto& [place, lane] : lanes_) {
      if (!lane) continue;
      const auto end = std::make_shared<runtime::Event>();
      end->record(lane->stream);
      ends.push_back(end);
    }
  }
  poll_until([&] { return std::ranges::all_of(ends, &runtime::Event::query); });
  const std::lock_guard lock(lanes_mutex_);
  lanes_.clear();
  links_.forget();
  buffers_.release();
  linked_devices_ = 0;
}

HcclBackend::HcclBackend(GroupSpec spec, const Options& options)
    : NpuBackend(std::move(spec), npu_rules("hccl", &chip::Chip::hccl),
                 c10::make_intrusive<Options>(options)) {
  static_cast<Options&>(*getBackendOptions()).is_high_priority_stream = false;
  if (options.op_timeout && options.op_timeout->count() > 0) setTimeout(*options.op_timeout);
}

std::string HcclBackend::communicator_name() {
  const auto options = c10::static_intrusive_pointer_cast<Options>(getBackendOptions());
  const auto chosen = options->hccl_config.find("group_name");
  const auto* name =
      chosen == options->hccl_config.end() ? &getGroupUid() : std::get_if<std::string>(&chosen->second);
  TORCH_CHECK_TYPE(name != nullptr, "hccl_config[\"group_name\"] must be a string");
  name_group(*name, *this);
  return *name;
}

std::optional<int64_t> HcclBackend::buffer_megabytes() {
  const HcclConfig& config = static_cast<Options&>(*getBackendOptions()).hccl_config;
  const auto given = config.find("hccl_buffer_size");
  const auto* number = given == config.end() ? nullptr : std::get_if<int64_t>(&given->second);
  return number != nullptr ? std::optional(*number) : std::nullopt;
}

void HcclBackend::check_settings() {
  check_hccl_settings(static_cast<Options&>(*getBackendOptions()).hccl_config);
}

c10::intrusive_ptr<c10d::Backend> HcclBackend::make_subgroup(GroupSpec spec,
                                                             const c10d::Backend::Options* options) {
  npu::note_finding({.rule = runtime::Rule::kUnconfirmedLimit,
                     .operation = "split_group",
                     .card_does =
                         "The vendor's back end does not split groups. DeviceMesh splits the default "
                         "group if it has a device_id, in newer releases of PyTorch.",
                     .evidence = "Ascend/pytorch torch_npu/csrc/distributed/ProcessGroupHCCL.hpp",
                     .instead = "Call new_group, and give init_process_group no device_id."});
  const auto* given = dynamic_cast<const Options*>(options);
  Options own = given != nullptr ? *given : Options();
  // The parent's options are the default, and two communicators cannot share a name.
  const HcclConfig& parents = static_cast<Options&>(*getBackendOptions()).hccl_config;
  if (own.hccl_config == parents) own.hccl_config.erase("group_name");
  return c10::make_intrusive<HcclBackend>(std::move(spec), own);
}

void HcclBackend::register_window(int64_t bytes, const std::vector<int>& peers) {
  TORCH_CHECK(bytes > 0, "Window memory must be greater than 0.",
              error_line(ErrorModule::kDist, ErrorCode::kParam));
  TORCH_CHECK(windows() == nullptr, "Window memory cannot be registered repeatedly.",
              error_line(ErrorModule::kDist, ErrorCode::kUnavailable));
  TORCH_CHECK(std::ranges::all_of(peers, [&](int peer) { return peer >= 0 && peer < getSize(); }),
              "peer_ranks is ", peers, ", but the group has ", getSize(), " ranks",
              error_line(ErrorModule::kDist, ErrorCode::kParam));
  const at::Tensor window = at::empty({bytes}, at::device(npu::kNpu).dtype(at::kChar));
  auto all = std::make_shared<const Windows>(
      Windows{getRank(), getSize(),
              exchange_storages(*spec().store, c10::str("window/", generation_of(spec())), getRank(), peers,
                                window.storage())});
  const std::lock_guard lock(windows_mutex_);
  window_ = window;
  windows_ = std::move(all);
}

at::Tensor HcclBackend::window() const {
  const std::lock_guard lock(windows_mutex_);
  TORCH_CHECK(window_.defined(), "window memory must be registered before get.",
              error_line(ErrorModule::kDist, ErrorCode::kUnavailable));
  return window_;
}

std::shared_ptr<const Windows> HcclBackend::windows() const {
  const std::lock_guard lock(windows_mutex_);
  return windows_;
}

void HcclBackend::release_resources() { forget_group(*this); }

LcclBackend::LcclBackend(GroupSpec spec)
    : NpuBackend(std::move(spec), npu_rules("lccl", &chip::Chip::lccl)) {}

}  // namespace anypu::distributed
