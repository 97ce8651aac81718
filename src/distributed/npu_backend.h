#pragma once

#include <map>
#include <optional>

#include "distributed/card_buffers.h"
#include "distributed/card_links.h"
#include "distributed/engine_backend.h"
#include "distributed/hccl_settings.h"
#include "distributed/lane.h"
#include "distributed/windows.h"

namespace anypu::distributed {

// `hccl` and `lccl`. Calls run on lanes of the group's, after the work that the caller's stream had at the
// call: one for the collectives, and one for each peer and direction. A blocking collective stays on the
// caller's stream where nothing can tell. Waiting makes a stream wait, not the host.
class NpuBackend : public EngineBackend {
 public:
  bool supportsCoalescing() const override { return true; }

  // For an operator whose work uses the engine itself. `join` hands it over, and the work is then launched as
  // a collective, between the group's earlier calls and its later ones.
  npu::RandomDraw launch_in_turn(const runtime::Stream& stream, npu::Launch& launch,
                                 c10::function_ref<void(CommunicatorPtr, collectives::Timeout)> join);

  // The collectives' lane. The program may now wait for it, so blocking collectives run there too.
  const runtime::Stream& reveal_collective_stream(int device);

 protected:
  using EngineBackend::EngineBackend;

  // What a card checks when it makes a communicator.
  virtual void check_settings() {}
  // What the group's own options ask for.
  virtual std::optional<int64_t> buffer_megabytes() { return std::nullopt; }

 private:
  WorkPtr run(CommunicatorPtr communicator, Job job, bool blocking) override;
  WorkPtr post(CommunicatorPtr communicator, Job job, collectives::Mailbox::Handle transfer) override;
  void drain() override;

  // A transfer's direction and peer. Empty for collectives.
  using Route = std::optional<std::pair<c10d::OpType, int>>;

  const runtime::Stream& callers_stream(const Job& job);
  // See Note [A card's links].
  void open_link(collectives::Communicator& communicator, int device);
  // Needs the mutex.
  const std::shared_ptr<Lane>& lane_of(int device, Route route);
  // Makes the lane wait for the caller's stream. Needs the mutex.
  const std::shared_ptr<Lane>& lane_behind(const runtime::Stream& callers, Route route);

  CardLinks links_{spec()};
  CardBuffers buffers_;
  // A bit for each device that the group's own communicator has used.
  std::atomic<uint32_t> linked_devices_{0};
  std::mutex lanes_mutex_;
  // By device and route.
  std::map<std::pair<int, Route>, std::shared_ptr<Lane>> lanes_;
  bool is_lane_revealed_ = false;
  // The engine runs one collective at a time.
  const std::shared_ptr<CallOrder> collectives_ = std::make_shared<CallOrder>();
};

class HcclBackend final : public NpuBackend {
 public:
  struct Options : torch_compat::OptionsWithRanks {
    Options() : torch_compat::OptionsWithRanks("hccl") {}

    // It reads as a card's does. Once it is set it replaces the group's timeout, unless it is zero.
    static constexpr std::chrono::seconds kUnsetOpTimeout{10};
    std::optional<std::chrono::milliseconds> op_timeout;
    bool is_high_priority_stream = false;
    std::string group_id;
    // Hints for a card, except for "group_name".
    HcclConfig hccl_config;
  };

  HcclBackend(GroupSpec spec, const Options& options);

  // The name by which fused operators refer to the group.
  std::string communicator_name();
  // The list of names must not keep the group alive.
  void release_resources() override;

  // Allocates this rank's window on the current device, and maps those of the peers, which must do the same.
  void register_window(int64_t bytes, const std::vector<int>& peers);
  at::Tensor window() const;
  // Null before then.
  std::shared_ptr<const Windows> windows() const;

 private:
  void check_settings() override;
  std::optional<int64_t> buffer_megabytes() override;
  c10::intrusive_ptr<c10d::Backend> make_subgroup(GroupSpec spec,
                                                  const c10d::Backend::Options* options) override;

  mutable std::mutex windows_mutex_;
  at::Tensor window_;
  std::shared_ptr<const Windows> windows_;
};

class LcclBackend final : public NpuBackend {
 public:
  explicit LcclBackend(GroupSpec spec);

 private:
  c10::intrusive_ptr<c10d::Backend> make_subgroup(GroupSpec spec, const Options* /*options*/) override {
    return c10::make_intrusive<LcclBackend>(std::move(spec));
  }
};

}  // namespace anypu::distributed
