#include "npu/graph/external_event.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "base/text.h"
#include "npu/errors.h"
#include "npu/kernels/executor.h"
#include "npu/launch/launch.h"
#include "runtime/streams/capture.h"
#include "runtime/streams/spoiled_memory.h"

namespace anypu::npu {
namespace {

using Seconds = std::chrono::duration<double>;

// A card's limit. It holds here for a record that is on its way.
constexpr Seconds kLongestEventWait{1868};

Seconds patience_for_a_record() {
  const double given = parse_number<double>(variable("HCCL_EVENT_TIMEOUT").value_or("")).value_or(0);
  return Seconds(given > 0 ? given : 60);
}

// Calls functions around each replay, or at once around a launch that is not captured.
template <typename Before, typename After>
struct AroundLaunch final : ReplayHook {
  AroundLaunch(Before first, After last) : first(std::move(first)), last(std::move(last)) {}
  void before(const runtime::Stream& stream) override { first(stream); }
  void after(const runtime::Stream& stream) override { last(stream); }

  Before first;
  After last;
};

template <typename Before, typename After>
void launch_between(const runtime::Stream& stream, Launch middle, Before first, After last) {
  const bool is_captured = stream.capture() != nullptr;
  middle.replay = std::make_shared<AroundLaunch<Before, After>>(std::move(first), std::move(last));
  if (!is_captured) middle.replay->before(stream);
  launch(stream, middle);
  if (!is_captured) middle.replay->after(stream);
}

}  // namespace

class ExternalEvent::Flag {
 public:
  // These two are for the streams.
  void set() {
    executor().finish_issued_work();
    const std::lock_guard lock(mutex_);
    is_set_ = true;
    --records_on_their_way_;
    changed_.notify_all();
  }

  void take(Seconds patience) {
    // After one wait of a replay has given up, the others do so at once.
    thread_local bool gave_up = false;
    gave_up &= runtime::pending_failure() != nullptr;
    const auto start = std::chrono::steady_clock::now();
    std::unique_lock lock(mutex_);
    while (!is_set_ && !work_abandoned()) {
      const Seconds waited = std::chrono::steady_clock::now() - start;
      if (records_on_their_way_ > 0 ? waited > kLongestEventWait : gave_up || waited > patience) {
        gave_up = true;
        throw std::runtime_error(c10::str(
            "no record() of this ExternalEvent came in ", static_cast<int>(waited.count()),
            " s, so a card would hang here. Each replay needs its own update and record, and these must not "
            "overtake the replay before it. HCCL_EVENT_TIMEOUT sets how many seconds to wait."));
      }
      changed_.wait_for(lock, kInterruptPeriod);
    }
    is_set_ = false;
  }

  // The others are for the program's threads.
  void expect_record() {
    const std::lock_guard lock(mutex_);
    ++records_on_their_way_;
  }

  void order_wait(const runtime::Stream& stream) {
    runtime::Sanitizer* sanitizer = runtime::Runtime::sanitizer();
    if (sanitizer == nullptr) return;
    const std::lock_guard lock(mutex_);
    if (const auto mark = std::exchange(unused_mark_, std::nullopt)) {
      sanitizer->stream_waits(stream, *mark);
    } else {
      open_waits_.push_back(sanitizer->open_wait(stream));
    }
  }

  void forget_record() {
    const std::lock_guard lock(mutex_);
    unused_mark_.reset();
  }

  void order_record(const runtime::Stream& stream) {
    runtime::Sanitizer* sanitizer = runtime::Runtime::sanitizer();
    if (sanitizer == nullptr) return;
    std::unique_lock lock(mutex_);
    if (open_waits_.empty()) {
      unused_mark_ = sanitizer->mark(stream);
      return;
    }
    const runtime::LaunchStamp wait = open_waits_.front();
    open_waits_.pop_front();
    lock.unlock();
    sanitizer->close_wait(wait, sanitizer->mark(stream));
  }

  // Returns whether the same capture has recorded it.
  bool note_wait_call(const runtime::Stream& stream) {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(!std::exchange(is_waited_for_, true),
                "An ExternalEvent needs a record() between two calls of wait(). One record "
                "does not serve multiple wait operations.",
                pta_error(ErrorCode::kInternal));
    const runtime::Capture* capture = stream.capture();
    if (capture == nullptr) return false;
    waiting_capture_ = capture->id();
    if (recording_capture_ != capture->id()) return false;
    if (capture->observer()) capture->observer()->stream_waits(stream, captured_mark_);
    return true;
  }

  void note_record_call(const runtime::Stream& stream) {
    const std::lock_guard lock(mutex_);
    const runtime::Capture* capture = stream.capture();
    TORCH_CHECK(
        capture == nullptr || capture->id() != waiting_capture_ || capture->id() == recording_capture_,
        "A replay runs here in the order of the capture, so a graph cannot record an ExternalEvent "
        "that it has already waited for. Record it first.",
        pta_error(ErrorCode::kNotSupported));
    is_waited_for_ = false;
    if (capture == nullptr) return;
    recording_capture_ = capture->id();
    if (capture->observer()) captured_mark_ = capture->observer()->mark(stream);
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_set_ = false;
  int records_on_their_way_ = 0;

  bool is_waited_for_ = false;
  std::optional<runtime::VectorClock> unused_mark_;
  std::deque<runtime::LaunchStamp> open_waits_;
  // The latest captures that did so, and what that record came after.
  uint64_t waiting_capture_ = 0;
  uint64_t recording_capture_ = 0;
  runtime::VectorClock captured_mark_;
};

ExternalEvent::ExternalEvent() : flag_(std::make_shared<Flag>()) {}

void ExternalEvent::record(const runtime::Stream& stream) {
  flag_->note_record_call(stream);
  FunctionWork set([flag = flag_] { flag->set(); });
  launch_between(
      stream, {.name = "ExternalEvent.record", .kind = LaunchKind::kSignal, .work = std::move(set)},
      [flag = flag_](const runtime::Stream& /*stream*/) { flag->expect_record(); },
      [flag = flag_](const runtime::Stream& on) { flag->order_record(on); });
}

void ExternalEvent::wait(const runtime::Stream& stream) {
  // Such a pair orders nothing outside its graph.
  const bool is_inner = flag_->note_wait_call(stream);
  FunctionWork take([flag = flag_, patience = patience_for_a_record()] { flag->take(patience); });
  launch_between(
      stream,
      {.name = "ExternalEvent.wait",
       .kind = LaunchKind::kWait,
       .work = std::move(take),
       .waits_for_caller = !is_inner},
      [flag = flag_, is_inner](const runtime::Stream& on) {
        if (!is_inner) flag->order_wait(on);
      },
      [flag = flag_, is_inner](const runtime::Stream& /*stream*/) {
        if (is_inner) flag->forget_record();
      });
}

}  // namespace anypu::npu
