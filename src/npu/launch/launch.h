#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "npu/handles.h"
#include "npu/launch/work.h"

namespace anypu::npu {

enum class LaunchKind {
  kKernel,
  kCopy,
  // Calls into an interpreter from the stream's thread.
  kCallback,
  kReplay,
  // The host waits for the stream, as the program can tell, and then does the work itself.
  kHostRead,
  // These three involve other processes or the host, so no setting makes the caller wait for them.
  kCollective,
  kWait,
  kSignal,
};

enum class Timing {
  kInStreamOrder,
  // On the calling thread if the stream is idle and nothing observes launches. Otherwise nothing happens.
  kAtOnceOrNever,
  // As kHostRead, but for anypu's own sake: the program gains no order by it, and it counts as no wait.
  kAfterDraining,
};

// Where a launch takes its random numbers from. Empty means the device's default generator.
struct Draw {
  std::optional<at::Generator> generator;
};

// What a dry run makes of a result that it cannot know, where zeros would mislead. See Note [Dry runs].
struct Guess {
  enum class Kind : uint8_t { kNone, kTrue, kSpread };

  Kind kind = Kind::kNone;
  // Indices go round this many choices. A row of them lies along `dim`, or is a single one.
  int64_t choices = 0;
  std::optional<int64_t> dim;
  // Writes the integer results, where those follow from the integer operands alone.
  std::function<void()> write_indices;
};

// For recorded work that must keep its place among work outside the graph, as a collective must in its group.
class ReplayHook {
 public:
  virtual ~ReplayHook() = default;
  // On the calling thread, around the launch of each replay.
  virtual void before(const runtime::Stream& stream) = 0;
  virtual void after(const runtime::Stream& stream) = 0;
};

// All device work is described by one of these. It borrows its accesses and its work for the length of the
// call.
struct Launch {
  // Must outlive the process's streams, as a literal does.
  const char* name;
  LaunchKind kind = LaunchKind::kKernel;
  c10::ArrayRef<Access> accesses;
  std::optional<Draw> draw;
  Work&& work;
  // It takes about as long to run as to hand to another thread, so it runs on the caller if its stream is
  // idle.
  bool tiny = false;
  Timing timing = Timing::kInStreamOrder;
  // If a replay would not do the right thing, the reason. A capture then refuses the launch.
  const char* unreplayable = nullptr;
  std::shared_ptr<ReplayHook> replay;
  // False where it only prepares a call, or where the caller counts the call with its line.
  bool is_counted = true;
  // It waits for something that the caller may have yet to issue, so the caller must not wait for it.
  bool waits_for_caller = false;
  // In a dry run, the work itself sees to which of its tensors hold values.
  bool minds_values = false;
  Guess guess;

  bool involves_others() const { return kind >= LaunchKind::kCollective; }
};

// Whether work on these tensors is tiny. Each costs a dispatch, however small it is.
constexpr bool is_tiny(int64_t tensors, int64_t elements) { return tensors * 256 + elements <= 4096; }

// Queues the work, runs it or records it: this alone decides about blocking, capture and random draws. An
// error of queued work is thrown by the next synchronization. Returns the draw, which `resolve` turns into
// the numbers that the work ran with. Thread-safe.
RandomDraw launch(const runtime::Stream& stream, const Launch& launch);

// Whether launches on the stream finish before their call returns.
bool launches_block(const runtime::Stream& stream);

}  // namespace anypu::npu
