#include "distributed/serial_queue.h"

#include <atomic>
#include <thread>

#include <c10/util/ScopeExit.h>

#include "base/interrupt.h"

namespace anypu::distributed {
namespace {

std::atomic<int> unfinished_calls{0};
thread_local const void* queue_of_this_thread = nullptr;

}  // namespace

SerialQueue::~SerialQueue() {
  const std::lock_guard lock(state_->mutex);
  state_->closed = true;
  state_->changed.notify_all();
}

void SerialQueue::push(std::function<void()> call) {
  const std::shared_ptr<State> state = state_;
  std::unique_lock lock(state->mutex);
  if (!state->has_thread) std::thread(&State::work, state).detach();
  state->has_thread = true;
  ++unfinished_calls;
  state->calls.push_back(std::move(call));
  // A future's callback that starts a collective may wait for it, as DDP's PowerSGD hook does.
  if (queue_of_this_thread == state.get()) return state->run_queued(lock);
  lock.unlock();
  state->changed.notify_all();
}

bool SerialQueue::run_if_idle(c10::function_ref<void()> call) {
  {
    const std::lock_guard lock(state_->mutex);
    if (!state_->is_idle()) return false;
    state_->busy = true;
  }
  const auto release = c10::make_scope_exit([this] {
    const std::lock_guard lock(state_->mutex);
    state_->busy = false;
    if (!state_->calls.empty()) state_->changed.notify_all();
  });
  call();
  return true;
}

void SerialQueue::drain() {
  if (queue_of_this_thread == state_.get()) return;
  wait_interruptibly([this] {
    std::unique_lock lock(state_->mutex);
    return state_->changed.wait_for(lock, kInterruptPeriod, [this] { return state_->is_idle(); });
  });
}

void SerialQueue::drain_all(std::chrono::milliseconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (unfinished_calls > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void SerialQueue::State::work() {
  queue_of_this_thread = this;
  std::unique_lock lock(mutex);
  while (true) {
    changed.wait(lock, [this] { return calls.empty() ? closed : !busy; });
    if (calls.empty()) return;
    busy = true;
    run_queued(lock);
    busy = false;
    changed.notify_all();
  }
}

void SerialQueue::State::run_queued(std::unique_lock<std::mutex>& lock) {
  while (!calls.empty()) {
    std::function<void()> call = std::exchange(calls.front(), nullptr);
    calls.pop_front();
    lock.unlock();
    call();
    // Releasing a tensor may need the interpreter's lock.
    call = nullptr;
    --unfinished_calls;
    lock.lock();
  }
}

}  // namespace anypu::distributed
