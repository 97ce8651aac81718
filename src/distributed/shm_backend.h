#pragma once

#include "distributed/engine_backend.h"
#include "distributed/serial_queue.h"

namespace anypu::distributed {

// `shm`, for CPU tensors. Asynchronous collectives run on a thread of the group, the others on the caller's.
class ShmBackend final : public EngineBackend {
 public:
  explicit ShmBackend(GroupSpec spec);

  // Also sums sparse COO tensors, as Gloo does.
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;

 private:
  WorkPtr run(CommunicatorPtr communicator, Job job, bool blocking) override;
  WorkPtr post(CommunicatorPtr communicator, Job job, collectives::Mailbox::Handle transfer) override;
  void drain() override { queue_.drain(); }
  c10::intrusive_ptr<c10d::Backend> make_subgroup(GroupSpec spec, const Options* /*options*/) override {
    return c10::make_intrusive<ShmBackend>(std::move(spec));
  }

  SerialQueue queue_;
};

}  // namespace anypu::distributed
