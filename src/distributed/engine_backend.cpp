#include "distributed/engine_backend.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "base/system.h"
#include "distributed/dry_job.h"
#include "npu/kernels/executor.h"

namespace anypu::distributed {
namespace {

// The calls between startCoalescing() and endCoalescing().
class BatchWork final : public c10d::Work {
 public:
  BatchWork(int rank, std::vector<WorkPtr> parts)
      : Work(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool isCompleted() override { return std::ranges::all_of(parts_, &Work::isCompleted); }
  bool isSuccess() const override { return std::ranges::all_of(parts_, &Work::isSuccess); }
  void synchronize() override { std::ranges::for_each(parts_, &Work::synchronize); }

  bool wait(std::chrono::milliseconds timeout) override {
    for (const WorkPtr& part : parts_) part->wait(timeout);
    return true;
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> all;
    for (const WorkPtr& part : parts_) std::ranges::copy(part->result(), std::back_inserter(all));
    return all;
  }

  // On the host, calls end in the order in which their futures were asked for, so waiting after the last does
  // not block. On a device it makes a stream wait.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    std::vector futures{make_future()};
    futures[0]->markCompleted(std::vector<at::Tensor>());
    for (const WorkPtr& part : parts_) futures.push_back(part->getFuture());
    const auto last = std::move(futures.back());
    futures.pop_back();
    return last->then(
        [futures, all = result()](c10::ivalue::Future& ended) {
          for (const auto& future : futures) future->wait();
          return ended.value(), c10::IValue(all);
        },
        last->elementType());
  }

 private:
  const std::vector<WorkPtr> parts_;
};

}  // namespace

void forget_waited_work(c10d::Work& work) {
  if (c10d::allow_inflight_collective_as_graph_input()) c10d::unregister_work(WorkPtr::reclaim_copy(&work));
}

c10::intrusive_ptr<c10::ivalue::Future> make_future(std::vector<c10::Device> devices) {
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
}

EngineBackend::EngineBackend(GroupSpec spec, Rules rules, c10::intrusive_ptr<Options> options)
    : torch_compat::Backend(spec.rank, spec.size),
      rules_(std::move(rules)),
      spec_(std::move(spec)),
      options_(options ? std::move(options) : c10::make_intrusive<Options>(rules_.backend())),
      timeout_(spec_.timeout) {
  TORCH_CHECK_VALUE(spec_.store, rules_.backend(), ": expected a store");
  options_->timeout = spec_.timeout;
  torch_compat::set_global_ranks(*options_, spec_.global_ranks);
  healthy_communicator();
}

void EngineBackend::setTimeout(std::chrono::milliseconds timeout) { timeout_ = options_->timeout = timeout; }

c10::intrusive_ptr<c10d::Backend> EngineBackend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                       const std::vector<int>& ranks,
                                                       const c10::intrusive_ptr<Options>& options) {
  const uint64_t ordinal = splits_++;
  const auto place = std::ranges::find(ranks, spec_.rank);
  if (place == ranks.end()) return nullptr;
  // PyTorch names its store by how many groups a rank has, and ranks may differ in that.
  const std::string prefix = c10::str("split/", generation_of(spec_), "/", ordinal, "/", ranks.front());
  GroupSpec part{c10::make_intrusive<c10d::PrefixStore>(prefix, spec_.store),
                 static_cast<int>(place - ranks.begin()), static_cast<int>(ranks.size()),
                 options ? options->timeout : timeout_.load()};
  for (const int rank : ranks)
    part.global_ranks.push_back(spec_.global_ranks.empty() ? rank : spec_.global_ranks.at(rank));
  return make_subgroup(std::move(part), options.get());
}

CommunicatorPtr EngineBackend::healthy_communicator() {
  TORCH_CHECK(process_id() == owner_, rules_.backend(), ": a forked child cannot use its parent's group");
  // On a device, the program and its current stream run beside the group's stream.
  const int threads_per_rank = rules_.device_type() == c10::kCPU ? 1 : 3;
  const std::lock_guard lock(mutex_);
  try {
    if (is_shut_down_) throw collectives::GroupError("the group has been destroyed");
    if (!communicator_) communicator_ = connect(spec_, threads_per_rank);
    communicator_->group().throw_if_failed();
  } catch (const collectives::GroupError& error) {
    rules_.raise(error);
  }
  return communicator_;
}

c10d::ErrorType EngineBackend::getError() {
  const std::lock_guard lock(mutex_);
  const bool failed = communicator_ && communicator_->group().has_failed();
  return failed ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
}

void EngineBackend::abort() {
  if (getpid() != owner_) return;
  const std::lock_guard lock(mutex_);
  if (!communicator_) return;
  collectives::Group& group = communicator_->group();
  group.report(group.options().name_rank(rank_) + " aborted the group");
}

void EngineBackend::shutdown() {
  {
    const std::lock_guard lock(mutex_);
    is_shut_down_ = true;
  }
  reconnect();
}

void EngineBackend::reconnect() {
  if (getpid() != owner_) return;
  drain();
  CommunicatorPtr old;
  const std::lock_guard lock(mutex_);
  old.swap(communicator_);
}

void EngineBackend::startCoalescing() {
  const std::lock_guard lock(mutex_);
  batch_.emplace();
}

WorkPtr EngineBackend::endCoalescing() {
  const std::lock_guard lock(mutex_);
  TORCH_CHECK(batch_, rules_.backend(), ": coalescing ends without having started");
  return c10::make_intrusive<BatchWork>(rank_, *std::exchange(batch_, std::nullopt));
}

bool EngineBackend::is_coalescing() {
  const std::lock_guard lock(mutex_);
  return batch_.has_value();
}

WorkPtr EngineBackend::collect(WorkPtr work) {
  const std::lock_guard lock(mutex_);
  if (batch_) batch_->push_back(work);
  return work;
}

Job EngineBackend::start(const char* name, c10d::OpType type) const {
  rules_.check_operation(name);
  // A transfer goes on beside the calls that follow it.
  return {name, type, c10d::isP2POp(type) ? nullptr : &staging_buffers_};
}

WorkPtr EngineBackend::send(Tensors& tensors, int destination, int tag) {
  return transfer(start("send", c10d::OpType::SEND), tensors, destination, tag);
}

WorkPtr EngineBackend::recv(Tensors& tensors, int source, int tag) {
  return transfer(start("recv", c10d::OpType::RECV), tensors, source, tag);
}

WorkPtr EngineBackend::recvAnysource(Tensors& tensors, int tag) {
  rules_.require(rules_.limits().any_source, "recv", ErrorCode::kNotSupported,
                 "this chip cannot receive from any source; name the sender");
  return transfer(start("recv", c10d::OpType::RECVANYSOURCE), tensors, std::nullopt, tag);
}

WorkPtr EngineBackend::transfer(Job job, Tensors& tensors, std::optional<int> peer, int tag) {
  rules_.require(tensors.size() == 1, job.name, ErrorCode::kParam, "expected one tensor, but got ",
                 tensors.size());
  rules_.require(!peer || (*peer >= 0 && *peer < size_), job.name, ErrorCode::kValue, "a group of ", size_,
                 " has no rank ", peer.value_or(0));
  const at::Tensor& tensor = tensors[0];
  rules_.check_buffer(job.name, tensor);
  collectives::Block block = job.type == c10d::OpType::SEND ? job.read(tensor) : job.write(tensor);
  job.results = tensors;
  job.routine.timeout = timeout_;
  job.peer = peer.value_or(-1);
  if (CommunicatorPtr communicator = healthy_communicator(); communicator->played_peers() != nullptr)
    return collect(run(std::move(communicator), std::move(job), /*blocking=*/false));
  // A transfer may outlive its Work. A device's memory is kept by its stream instead.
  auto owner = std::make_shared<std::tuple<c10::Storage, Staging, std::vector<std::byte>>>(
      tensor.is_cpu() ? tensor.storage() : c10::Storage(), job.routine.staging, std::vector<std::byte>());
  if (!tensor.is_cpu() && npu::is_dry_run()) block = dry_message(job, block, std::get<2>(*owner));
  auto handle = std::make_shared<collectives::Transfer>(block, engine_type(tensor.scalar_type()),
                                                        peer.value_or(collectives::Transfer::kAnySource),
                                                        rules_.limits().tags ? tag : 0, std::move(owner));
  return collect(post(healthy_communicator(), std::move(job), std::move(handle)));
}

}  // namespace anypu::distributed
