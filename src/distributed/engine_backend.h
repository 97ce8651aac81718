#pragma once

#include <unistd.h>

#include "distributed/connection.h"
#include "distributed/job.h"
#include "torch_compat/backend.h"

namespace anypu::distributed {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using CommunicatorPtr = std::shared_ptr<collectives::Communicator>;

// Checks c10d's calls and turns them into jobs for the engine. A subclass decides where and when they run.
class EngineBackend : public torch_compat::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;

  // Blocks until all ranks have joined.
  EngineBackend(GroupSpec spec, Rules rules, c10::intrusive_ptr<Options> options = nullptr);

  const std::string getBackendName() const override { return rules_.backend(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return submitted_; }
  c10d::ErrorType getError() override;

  // Fails the group on all ranks.
  void abort() override;
  // Finishes the work so far, and leaves the group.
  void shutdown() override;
  // Like shutdown(), but the next call joins the other ranks anew, which ends a failure.
  void reconnect();
  const GroupSpec& spec() const { return spec_; }
  bool is_on_one_host() { return healthy_communicator()->group().mirror() == nullptr; }

  bool supportsSplitting() const override { return torch_compat::kSplitsAnyBackend; }
  // Null for a rank that is not among `ranks`, which are this group's.
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;

  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& opts) override;
  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

 protected:
  // `blocking` says that the caller will wait at once.
  virtual WorkPtr run(CommunicatorPtr communicator, Job job, bool blocking) = 0;
  // The job has one tensor and no collectives. Its type says whether this rank sends.
  virtual WorkPtr post(CommunicatorPtr communicator, Job job, collectives::Mailbox::Handle transfer) = 0;
  // Blocks until what run() was given has ended, well or not.
  virtual void drain() = 0;
  // Another group of the same back end. The options may be another back end's, or null.
  virtual c10::intrusive_ptr<c10d::Backend> make_subgroup(GroupSpec spec, const Options* options) = 0;

  bool is_coalescing();
  Job start(const char* name, c10d::OpType type) const;
  template <class CallOptions>
  WorkPtr submit(Job job, const CallOptions& opts) {
    job.routine.timeout = opts.timeout.count() > 0 ? opts.timeout : timeout_.load();
    ++submitted_;
    return collect(run(healthy_communicator(), std::move(job), torch_compat::will_wait_at_once(opts)));
  }

  // Counts a collective that is launched without a job, and gives what it runs on.
  std::pair<CommunicatorPtr, collectives::Timeout> start_without_job() {
    ++submitted_;
    return {healthy_communicator(), timeout_.load()};
  }

  const Rules rules_;

 private:
  CommunicatorPtr healthy_communicator();
  WorkPtr collect(WorkPtr work);
  WorkPtr transfer(Job job, Tensors& tensors, std::optional<int> peer, int tag);

  const GroupSpec spec_;
  const pid_t owner_ = getpid();
  c10::intrusive_ptr<Options> options_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<uint64_t> submitted_ = 0;
  std::atomic<uint64_t> splits_ = 0;
  mutable StagingBuffers staging_buffers_;
  std::mutex mutex_;
  CommunicatorPtr communicator_;
  bool is_shut_down_ = false;
  std::optional<std::vector<WorkPtr>> batch_;
};

// What every Work here must do once it has been waited for.
void forget_waited_work(c10d::Work& work);

// A Future of a list of tensors, which synchronizes with streams if it has a device.
c10::intrusive_ptr<c10::ivalue::Future> make_future(std::vector<c10::Device> devices = {});

}  // namespace anypu::distributed
