#pragma once

#include <map>
#include <variant>

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include "distributed/engine_backend.h"
#include "npu/launch/launch.h"

namespace anypu::distributed {

// `hccl` and `lccl`. A blocking collective runs on the caller's stream. Other calls run on a stream of the
// group's, after the work that the caller's had at the call. Waiting makes a stream wait, not the host.
class NpuBackend : public EngineBackend {
 public:
  bool supportsCoalescing() const override { return true; }

  // For an operator whose work uses the engine itself. `join` hands it over, and the work is then launched as
  // a collective, between the group's earlier calls and its later ones.
  npu::RandomDraw launch_in_turn(const runtime::Stream& stream, npu::Launch& launch,
                                 c10::function_ref<void(CommunicatorPtr, collectives::Timeout)> join);

 protected:
  using EngineBackend::EngineBackend;

 private:
  WorkPtr run(CommunicatorPtr communicator, Job job, bool blocking) override;
  WorkPtr post(CommunicatorPtr communicator, Job job, collectives::Mailbox::Handle transfer) override;
  void drain() override;

  // Where the job runs, made to wait for the caller's stream and for the group's previous call.
  c10::Stream stream_for(const Job& job, bool blocking);

  std::mutex stream_mutex_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;
  // The end of the latest call. The engine runs one collective at a time, whichever streams they are on.
  std::shared_ptr<c10::Event> latest_end_;
};

class HcclBackend final : public NpuBackend {
 public:
  struct Options : c10d::Backend::Options {
    Options() : c10d::Backend::Options("hccl") {}

    // Replaces the group's timeout, unless it is zero.
    std::chrono::milliseconds op_timeout{0};
    bool is_high_priority_stream = false;
    std::string group_id;
    // Hints for a card, except for "group_name".
    std::map<std::string, std::variant<int64_t, std::string>> hccl_config;
  };

  HcclBackend(GroupSpec spec, const Options& options);

  // The name by which fused operators refer to the group.
  std::string communicator_name();
  // The living back end that last gave that name, or null. Thread-safe.
  static c10::intrusive_ptr<HcclBackend> find(const std::string& communicator_name);
  // The list of names must not keep the group alive.
  void release_resources() override;
};

class LcclBackend final : public NpuBackend {
 public:
  explicit LcclBackend(GroupSpec spec);
};

}  // namespace anypu::distributed
