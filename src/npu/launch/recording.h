#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "npu/kernels/global_flags.h"
#include "npu/launch/launch.h"
#include "runtime/streams/capture.h"

namespace anypu::npu {

// The launches of a capture. A replay runs them in launch order, which is legal for any set of streams.
// Adding is thread-safe, and nothing else is.
class Recording final : public runtime::Capture {
 public:
  explicit Recording(runtime::PoolId pool);

  // Null unless the stream is being captured.
  static Recording* of(const runtime::Stream& stream) { return static_cast<Recording*>(stream.capture()); }

  void add(const runtime::Stream& stream, const Launch& launch, std::unique_ptr<Work> work);
  // See Note [Captured draws].
  RandomDraw draw_from(const at::Generator& generator);
  // Ends the capture.
  void finish();
  // Lives for as long as the graph or a queued replay does.
  std::weak_ptr<const void> lifetime() const { return running_; }

  void replay(const runtime::Stream& stream);
  // The launches, in order.
  std::vector<const char*> names() const;
  // Later replays give one of the launches another value for an argument. A tensor must be laid out as the
  // old one was, and the caller keeps it alive.
  void rebind(size_t index, const std::string& argument, const c10::IValue& value);

  // The stream's launches between the two can be replaced. The first is false if the stream has an open
  // group, and the second is empty if it has none.
  bool open_group(const runtime::Stream& stream);
  std::optional<std::vector<size_t>> close_group(const runtime::Stream& stream);
  // Once the stream gets there, replays run the other's launches in these places.
  void replace(const std::vector<size_t>& places, Recording& other, const runtime::Stream& stream);

  // A replay skips the launches between the two unless the flag is set when it gets there. They nest. The
  // second is false if none is open.
  void open_condition(std::shared_ptr<const bool> flag);
  bool close_condition();

 private:
  class Replay;
  struct Condition {
    std::shared_ptr<const bool> flag;
    std::shared_ptr<const Condition> outer;

    bool holds() const { return *flag && (!outer || outer->holds()); }
  };
  // A launch that can be replaced while replays are queued.
  struct Slot {
    std::mutex mutex;
    std::shared_ptr<Work> current;
    // As the program has asked so far. Only its threads use this.
    std::shared_ptr<Work> latest;
  };
  struct Node {
    // Null if there is a slot.
    std::shared_ptr<Work> work;
    GlobalFlags flags;
    std::shared_ptr<Slot> slot;
    // Null if it always runs.
    std::shared_ptr<const Condition> condition;

    Work& latest() const { return slot ? *slot->latest : *work; }
  };
  // An access that owns what it points at.
  struct KeptAccess {
    explicit KeptAccess(const Access& access);
    Access view() const;

    Access access;
    c10::DimVector sizes;
    c10::DimVector strides;
    std::shared_ptr<runtime::Selection> selection;
  };

  void check_memory_is_mapped();

  std::mutex recording_mutex_;
  // Queued replays share it, so a change makes a copy.
  std::shared_ptr<std::vector<Node>> nodes_ = std::make_shared<std::vector<Node>>();
  // Two streams may replay one graph, which is a race but must not be a crash.
  const std::shared_ptr<std::mutex> running_ = std::make_shared<std::mutex>();
  // For each node.
  std::vector<std::vector<KeptAccess>> accesses_;
  std::vector<CapturedRange> ranges_;
  std::vector<std::shared_ptr<ReplayHook>> hooks_;
  std::vector<GlobalFlags> distinct_flags_;
  std::map<const runtime::Stream*, std::vector<size_t>> open_groups_;
  std::shared_ptr<const Condition> open_condition_;
  bool may_block_ = false;
  bool waits_for_caller_ = false;
  int64_t segments_returned_ = -1;
};

}  // namespace anypu::npu
