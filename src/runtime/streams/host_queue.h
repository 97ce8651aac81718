#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "runtime/streams/executor.h"
#include "runtime/streams/spoiled_memory.h"

namespace anypu::runtime {

// A queue with a thread of its own, which starts with the first task and sleeps when there is none.
// Tasks are numbered from 1 by their "ticket", so an untimed fence is just a number.
class HostQueue final : public Queue {
 public:
  static constexpr uint64_t kCapacity = 4096;

  // Tasks run through `runner`, if there is one.
  explicit HostQueue(int priority, TaskRunner runner = nullptr)
      : priority_(priority), runner_(std::move(runner)) {}
  // Runs what is pending first.
  ~HostQueue() override;

  void submit(std::unique_ptr<Task> task) override;
  // Does not wait for room. Returns the task's ticket.
  uint64_t push(std::unique_ptr<Task> task);
  bool run_if_idle(Task& task) override;
  void run_here(Task& task) override { runner_ ? runner_(task) : task.run(); }
  void fill(void* address, size_t bytes, uint8_t value) override { std::memset(address, value, bytes); }
  std::shared_ptr<Fence> fence(bool timed) override;
  void wait_for(std::shared_ptr<Fence> fence) override;
  bool idle() const override { return completed_.load() == submitted_.load(); }
  bool used() const override { return submitted_.load() > 0; }

 private:
  class TicketFence;

  void work();
  void run(Task& task);
  void complete_one();
  // Gives up after kInterruptPeriod.
  bool sleep_until_completed(uint64_t ticket);
  void wait_until_completed(uint64_t ticket);
  void keep_failure(std::shared_ptr<Failure> failure);
  std::shared_ptr<Failure> failure_up_to(uint64_t ticket);

  static constexpr uint64_t kNobodyWaits = UINT64_MAX;

  const int priority_;
  const TaskRunner runner_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable progressed_;
  std::vector<std::unique_ptr<Task>> pending_;
  std::thread worker_;
  bool worker_sleeps_ = false;

  bool stopping_ = false;
  std::shared_ptr<Failure> failure_;
  uint64_t failure_ticket_ = 0;
  // False only if there is no failure to raise. It saves each task the mutex.
  std::atomic<bool> may_have_failure_{false};

  // On lines of their own, since the two sides write one each and spin on the other.
  alignas(64) std::atomic<uint64_t> submitted_{0};
  alignas(64) std::atomic<uint64_t> completed_{0};
  // The earliest ticket that a sleeping thread waits for.
  std::atomic<uint64_t> wake_at_{kNobodyWaits};
};

// The function runs on a queue's thread once that has had no work for a while. Call it before any queue is
// made.
void call_on_resting_workers(void (*function)());

// With false, run_if_idle always declines, so that tests reach the paths of a busy stream.
void allow_running_on_caller(bool allowed);

}  // namespace anypu::runtime
