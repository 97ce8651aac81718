#include "runtime/streams/host_queue.h"

#include <csignal>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>
#include <utility>

#include "base/interrupt.h"
#include "base/system.h"

namespace anypu::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// Waking a thread costs about this much, so a shorter wait is spun through.
constexpr std::chrono::microseconds kQueueSpin{30};

constexpr std::chrono::milliseconds kRestAfter{100};

auto& rest_functions = *new std::vector<void (*)()>();
std::atomic<bool> caller_may_run{true};

template <typename Predicate>
bool spin_briefly(Predicate done) {
  if (done()) return true;
  for (const auto end = Clock::now() + kQueueSpin; Clock::now() < end;) {
    if (done()) return true;
    std::this_thread::yield();
  }
  return false;
}

void prepare_worker_thread(int priority) {
  pthread_setname_np(pthread_self(), "npu-stream");
  // These must reach the main thread, to break it out of a system call.
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGALRM, SIGCHLD}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // A priority is a hint: without the right to raise it, the call fails and nothing changes.
  if (priority < 0) setpriority(PRIO_PROCESS, thread_id(), getpriority(PRIO_PROCESS, getpid()) - 5);
}

}  // namespace

void call_on_resting_workers(void (*function)()) { rest_functions.push_back(function); }
void allow_running_on_caller(bool allowed) { caller_may_run = allowed; }

class HostQueue::TicketFence final : public Fence {
 public:
  explicit TicketFence(HostQueue& queue) : queue(queue) {}

  bool reached() const override { return queue.completed_.load() >= ticket; }
  void wait() const override { queue.wait_until_completed(ticket); }
  double milliseconds_since(const Fence& start) const override {
    return std::chrono::duration<double, std::milli>(reached_at -
                                                     static_cast<const TicketFence&>(start).reached_at)
        .count();
  }
  void raise_failure() const override {
    if (const auto failure = queue.failure_up_to(ticket)) failure->raise_once();
  }

  HostQueue& queue;
  uint64_t ticket = 0;
  Clock::time_point reached_at;
};

HostQueue::~HostQueue() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  has_work_.notify_one();
  if (worker_.joinable()) worker_.join();
}

void HostQueue::submit(std::unique_ptr<Task> task) {
  // Once full, wait for half of the room: resuming for each free slot would cost a wake-up a task.
  const uint64_t submitted = submitted_.load();
  if (submitted >= completed_.load() + kCapacity) wait_until_completed(submitted - kCapacity / 2);
  push(std::move(task));
}

uint64_t HostQueue::push(std::unique_ptr<Task> task) {
  std::unique_lock lock(mutex_);
  if (!worker_.joinable()) worker_ = std::thread([this] { work(); });
  pending_.push_back(std::move(task));
  const uint64_t ticket = ++submitted_;
  const bool wake = std::exchange(worker_sleeps_, false);
  lock.unlock();
  if (wake) has_work_.notify_one();
  return ticket;
}

bool HostQueue::run_if_idle(Task& task) {
  uint64_t last = completed_.load();
  if (!caller_may_run.load(std::memory_order_relaxed) || !submitted_.compare_exchange_strong(last, last + 1))
    return false;
  run(task);
  complete_one();
  return true;
}

std::shared_ptr<Fence> HostQueue::fence(bool timed) {
  auto fence = std::make_shared<TicketFence>(*this);
  if (timed && !idle()) {
    fence->ticket = push(make_task([fence] { fence->reached_at = Clock::now(); }));
  } else {
    fence->ticket = submitted_.load();
    if (timed) fence->reached_at = Clock::now();
  }
  return fence;
}

void HostQueue::wait_for(std::shared_ptr<Fence> fence) {
  const auto& point = static_cast<const TicketFence&>(*fence);
  HostQueue& other = point.queue;
  if (&other == this || (point.reached() && !other.failure_up_to(point.ticket))) return;
  submit(make_task([this, &other, ticket = point.ticket] {
    spin_briefly([&] { return other.completed_.load() >= ticket; });
    // Every wait points at earlier work, so this ends when that work does.
    while (!other.sleep_until_completed(ticket) && !work_abandoned()) {
    }
    if (auto failure = other.failure_up_to(ticket)) keep_failure(std::move(failure));
  }));
}

void HostQueue::work() {
  prepare_worker_thread(priority_);
  std::vector<std::unique_ptr<Task>> batch;
  while (true) {
    spin_briefly([this] { return !idle(); });
    uint64_t previous = 0;
    {
      std::unique_lock lock(mutex_);
      const auto wanted = [this] {
        worker_sleeps_ = pending_.empty();
        return !worker_sleeps_ || stopping_;
      };
      if (!has_work_.wait_for(lock, kRestAfter, wanted)) {
        lock.unlock();
        for (const auto function : rest_functions) function();
        lock.lock();
        has_work_.wait(lock, wanted);
      }
      if (pending_.empty()) return;
      batch.swap(pending_);
      previous = submitted_.load() - batch.size();
    }
    // A caller may be running the task before these.
    if (!spin_briefly([&] { return completed_.load() >= previous; })) {
      while (!sleep_until_completed(previous)) {
      }
    }
    for (auto& task : batch) {
      if (!work_abandoned()) run(*task);
      task.reset();
      complete_one();
    }
    batch.clear();
  }
}

void HostQueue::run(Task& task) {
  const auto pending =
      may_have_failure_.load(std::memory_order_relaxed) ? failure_up_to(UINT64_MAX) : nullptr;
  if (auto failure = attempt(task, pending, runner_)) keep_failure(std::move(failure));
}

void HostQueue::complete_one() {
  // Sequentially consistent, as is the sleeper's side: one of the two sees the other's write.
  if (++completed_ < wake_at_.load()) return;
  const std::lock_guard lock(mutex_);
  wake_at_ = kNobodyWaits;
  progressed_.notify_all();
}

bool HostQueue::sleep_until_completed(uint64_t ticket) {
  std::unique_lock lock(mutex_);
  return progressed_.wait_for(lock, kInterruptPeriod, [&] {
    if (ticket < wake_at_.load()) wake_at_ = ticket;
    return completed_.load() >= ticket;
  });
}

void HostQueue::wait_until_completed(uint64_t ticket) {
  if (spin_briefly([&] { return completed_.load() >= ticket; })) return;
  wait_interruptibly([&] { return sleep_until_completed(ticket); });
}

void HostQueue::keep_failure(std::shared_ptr<Failure> failure) {
  const std::lock_guard lock(mutex_);
  if (failure_ && !failure_->raised) return;
  failure_ = std::move(failure);
  may_have_failure_ = true;
  failure_ticket_ = completed_.load() + 1;
}

std::shared_ptr<Failure> HostQueue::failure_up_to(uint64_t ticket) {
  const std::lock_guard lock(mutex_);
  may_have_failure_ = failure_ && !failure_->raised;
  return may_have_failure_ && failure_ticket_ <= ticket ? failure_ : nullptr;
}

}  // namespace anypu::runtime
