#include "distributed/npu_backend.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "base/interrupt.h"
#include "distributed/registration.h"
#include "npu/launch/launch.h"
#include "portable/dist/backend_registry.h"

namespace anypu::distributed {
namespace {

const c10::impl::DeviceGuardImplInterface& npu_guard() { return *c10::impl::getDeviceGuardImpl(npu::kNpu); }

std::shared_ptr<c10::Event> event_at_end_of(c10::Stream stream) {
  auto event = std::make_shared<c10::Event>(npu::kNpu);
  event->record(stream);
  return event;
}

template <class Work>
void launch_job(c10::Stream stream, const Job& job, Work work) {
  c10::SmallVector<npu::Access, 2> accesses;
  for (const Job::Use& use : job.uses) {
    accesses.push_back(npu::Access::of(use.tensor, use.writes));
    npu_guard().recordDataPtrOnStream(use.tensor.storage().data_ptr(), stream);
  }
  npu::launch(npu::runtime_stream(stream), {.name = job.name,
                                            .kind = npu::LaunchKind::kCollective,
                                            .accesses = accesses,
                                            .work = npu::FunctionWork(std::move(work))});
}

// Polls, because synchronizing would use up the failure that the program's next synchronization should raise.
void poll_until(const std::function<bool()>& done) {
  std::chrono::microseconds pause{20};
  wait_interruptibly([&] {
    if (done()) return true;
    std::this_thread::sleep_for(pause);
    pause = std::min<std::chrono::microseconds>(pause * 2, std::chrono::milliseconds(5));
    return false;
  });
}

// Ends at a point of the stream that runs it.
class StreamWork : public c10d::Work {
 public:
  StreamWork(const CommunicatorPtr& communicator, Job& job, c10::Stream stream)
      : Work(communicator->group().rank(), job.type),
        stream_(stream),
        communicator_(communicator),
        results_(std::move(job.results)) {}

  // Marks the end. A future made any later would also wait for the calls that have followed.
  void end_here(bool with_future) {
    end_->record(stream_);
    if (with_future) make_stream_future();
  }

  const std::shared_ptr<c10::Event>& end() const { return end_; }
  bool isCompleted() override { return end_->query(); }

  bool isSuccess() const override {
    const CommunicatorPtr communicator = communicator_.lock();
    return !communicator || !communicator->group().has_failed();
  }

  void synchronize() override {
    ensure_end();
    end_->block(npu_guard().getStream(stream_.device()));
    forget_waited_work(*this);
  }

  // As with NCCL, the host waits too for a barrier, and when given a timeout.
  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (timeout > kNoTimeout) {
      const auto start = std::chrono::steady_clock::now();
      poll_until([&] { return end_->query() || std::chrono::steady_clock::now() - start > timeout; });
      TORCH_CHECK_WITH(DistBackendError, end_->query(), "wait() timed out after ",
                       collectives::format_seconds(timeout),
                       error_line(ErrorModule::kDist, ErrorCode::kTimeout));
    }
    if (timeout > kNoTimeout || opType_ == c10d::OpType::BARRIER) end_->synchronize();
    return true;
  }

  void blockCurrentStream() override { synchronize(); }
  std::vector<at::Tensor> result() override { return results_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    ensure_end();
    const std::lock_guard lock(mutex_);
    if (!future_) make_stream_future();
    return future_;
  }

 protected:
  virtual void ensure_end() {}

  const c10::Stream stream_;
  const std::shared_ptr<c10::Event> end_ = std::make_shared<c10::Event>(npu::kNpu);

 private:
  void make_stream_future() {
    const c10::StreamGuard guard(stream_);
    future_ = make_future({stream_.device()});
    future_->markCompleted(results_);
  }

  const std::weak_ptr<collectives::Communicator> communicator_;
  const std::vector<at::Tensor> results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// The stream starts a transfer at the call, but stops for it only once somebody needs it to have ended.
// Otherwise a receive would hold up the send behind it, which on a card has a stream of its own.
class TransferWork final : public StreamWork {
 public:
  TransferWork(CommunicatorPtr communicator, Job job, c10::Stream stream,
               collectives::Mailbox::Handle transfer)
      : StreamWork(communicator, job, stream),
        pending_(std::move(communicator)),
        job_(std::move(job)),
        transfer_(std::move(transfer)) {}

  // The tensor's memory must not be reused before the transfer has ended.
  ~TransferWork() override {
    try {
      TransferWork::ensure_end();
    } catch (const std::exception& error) {
      TORCH_WARN("A ", job_.name, " that nobody waited for may be incomplete: ", error.what());
    }
  }

  bool isCompleted() override {
    {
      const std::lock_guard lock(mutex_);
      if (pending_ && !pending_->mailbox().test(*transfer_)) return false;
    }
    ensure_end();
    return end_->query();
  }

  int sourceRank() const override {
    end_->synchronize();
    return transfer_->peer();
  }

 private:
  void ensure_end() override {
    const std::lock_guard lock(mutex_);
    if (!pending_) return;
    launch_job(stream_, job_, [engine = std::move(pending_), routine = job_.routine, transfer = transfer_] {
      engine->mailbox().wait(*transfer, routine.timeout);
      routine.staging.store();
    });
    end_here(/*with_future=*/false);
  }

  CommunicatorPtr pending_;
  const Job job_;
  const collectives::Mailbox::Handle transfer_;
};

struct NamedBackends {
  std::mutex mutex;
  std::map<std::string, c10::weak_intrusive_ptr<HcclBackend>> by_name;
};

NamedBackends& named_backends() {
  static auto& all = *new NamedBackends();
  return all;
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

c10::Stream NpuBackend::stream_for(const Job& job, bool blocking) {
  const c10::Device device =
      job.uses.empty() ? getBoundDeviceId().value_or(npu_guard().getDevice()) : job.uses[0].tensor.device();
  const c10::Stream callers = npu_guard().getStream(device);
  c10::Stream stream = callers;
  if (!blocking) {
    auto known = streams_.find(device.index());
    if (known == streams_.end())
      known = streams_.emplace(device.index(), npu_guard().getNewStream(device, 0)).first;
    stream = known->second;
    event_at_end_of(callers)->block(stream);
  }
  if (latest_end_) latest_end_->block(stream);
  return stream;
}

WorkPtr NpuBackend::run(CommunicatorPtr communicator, Job job, bool blocking) {
  const std::lock_guard lock(stream_mutex_);
  const c10::Stream stream = stream_for(job, blocking);
  auto work = c10::make_intrusive<StreamWork>(communicator, job, stream);
  launch_job(stream, job,
             [engine = std::move(communicator), routine = std::move(job.routine)] { routine.run(*engine); });
  work->end_here(/*with_future=*/!blocking);
  latest_end_ = work->end();
  return work;
}

WorkPtr NpuBackend::post(CommunicatorPtr communicator, Job job, collectives::Mailbox::Handle transfer) {
  const std::lock_guard lock(stream_mutex_);
  const c10::Stream stream = stream_for(job, /*blocking=*/false);
  launch_job(stream, job, [communicator, transfer, staging = job.routine.staging, type = job.type] {
    staging.load();
    collectives::Mailbox& mailbox = communicator->mailbox();
    type == c10d::OpType::SEND ? mailbox.send(transfer) : mailbox.receive(transfer);
  });
  latest_end_ = event_at_end_of(stream);
  return c10::make_intrusive<TransferWork>(std::move(communicator), std::move(job), stream,
                                           std::move(transfer));
}

npu::RandomDraw NpuBackend::launch_in_turn(
    const runtime::Stream& stream, npu::Launch& launch,
    c10::function_ref<void(CommunicatorPtr, collectives::Timeout)> join) {
  std::apply(join, start_without_job());
  launch.kind = npu::LaunchKind::kCollective;
  launch.tiny = false;
  const std::lock_guard lock(stream_mutex_);
  if (latest_end_) latest_end_->block(npu::torch_stream(stream));
  const npu::RandomDraw draw = npu::launch(stream, launch);
  latest_end_ = event_at_end_of(npu::torch_stream(stream));
  return draw;
}

void NpuBackend::drain() {
  std::vector<std::shared_ptr<c10::Event>> ends;
  if (const std::lock_guard lock(stream_mutex_); latest_end_) {
    ends.push_back(latest_end_);
    // Transfers end on the group's streams, outside the chain of calls.
    for (const auto& [device, stream] : streams_) ends.push_back(event_at_end_of(stream));
  }
  poll_until([&] { return std::ranges::all_of(ends, &c10::Event::query); });
}

HcclBackend::HcclBackend(GroupSpec spec, const Options& options)
    : NpuBackend(std::move(spec), npu_rules("hccl", &chip::Chip::hccl),
                 c10::make_intrusive<Options>(options)) {
  static_cast<Options&>(*getBackendOptions()).is_high_priority_stream = false;
  if (options.op_timeout.count() > 0) setTimeout(options.op_timeout);
}

std::string HcclBackend::communicator_name() {
  const auto options = c10::static_intrusive_pointer_cast<Options>(getBackendOptions());
  const auto chosen = options->hccl_config.find("group_name");
  const auto* name =
      chosen == options->hccl_config.end() ? &getGroupUid() : std::get_if<std::string>(&chosen->second);
  TORCH_CHECK_TYPE(name != nullptr, "hccl_config[\"group_name\"] must be a string");
  const std::lock_guard lock(named_backends().mutex);
  named_backends().by_name.insert_or_assign(
      *name, c10::weak_intrusive_ptr<HcclBackend>(c10::intrusive_ptr<HcclBackend>::reclaim_copy(this)));
  return *name;
}

void HcclBackend::release_resources() {
  const std::lock_guard lock(named_backends().mutex);
  std::erase_if(named_backends().by_name,
                [this](const auto& entry) { return entry.second._unsafe_get_target() == this; });
}

c10::intrusive_ptr<HcclBackend> HcclBackend::find(const std::string& communicator_name) {
  const std::lock_guard lock(named_backends().mutex);
  const auto found = named_backends().by_name.find(communicator_name);
  return found == named_backends().by_name.end() ? nullptr : found->second.lock();
}

LcclBackend::LcclBackend(GroupSpec spec)
    : NpuBackend(std::move(spec), npu_rules("lccl", &chip::Chip::lccl)) {}

}  // namespace anypu::distributed
