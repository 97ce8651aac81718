#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include <c10/util/FunctionRef.h>

namespace anypu::distributed {

// Runs calls one at a time and in order, on a thread that starts when it is first needed. Thread-safe.
// Calls must not throw. They may push more calls, and may destroy the queue.
class SerialQueue {
 public:
  // Does not wait: the thread ends after the last call.
  ~SerialQueue();

  void push(std::function<void()> call);
  // Runs the call on this thread if that keeps the order. Its exceptions pass through.
  bool run_if_idle(c10::function_ref<void()> call);
  void drain();

  // Waits up to `limit` until no queue has calls. Their threads must not touch an interpreter that has ended.
  static void drain_all(std::chrono::milliseconds limit);

 private:
  struct State {
    bool is_idle() const { return !busy && calls.empty(); }
    void work();
    void run_queued(std::unique_lock<std::mutex>& lock);

    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> calls;
    bool busy = false;
    bool has_thread = false;
    bool closed = false;
  };

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace anypu::distributed
