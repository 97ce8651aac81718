#include "runtime/shuffle/shuffled_executor.h"

#include <algorithm>
#include <atomic>
#include <deque>

#include "base/interrupt.h"

namespace anypu::runtime {

// Becomes a fence of the inner queue when its turn comes.
class ShuffledExecutor::DeferredFence final : public Fence {
 public:
  explicit DeferredFence(ShuffledExecutor& executor) : executor_(executor) {}

  void resolve(std::shared_ptr<Fence> fence) {
    inner = std::move(fence);
    resolved = true;
  }
  bool reached() const override { return resolved && inner->reached(); }
  void poll() const override {
    if (!reached()) executor_.run_some();
  }
  void wait() const override {
    executor_.run_until([this] { return reached(); });
  }
  void raise_failure() const override { inner->raise_failure(); }
  double milliseconds_since(const Fence& start) const override {
    return inner->milliseconds_since(*static_cast<const DeferredFence&>(start).inner);
  }

  std::atomic<bool> resolved{false};
  std::shared_ptr<Fence> inner;

 private:
  ShuffledExecutor& executor_;
};

class ShuffledExecutor::DeferredQueue final : public Queue {
 public:
  // Exactly one of the pointers is set.
  struct Item {
    std::unique_ptr<Task> task;
    std::shared_ptr<DeferredFence> to_resolve;
    std::shared_ptr<DeferredFence> to_await;
    bool timed = false;
    uint64_t blocking_turn = 0;
  };

  DeferredQueue(ShuffledExecutor& executor, std::unique_ptr<Queue> inner)
      : inner(std::move(inner)), executor_(executor) {}
  ~DeferredQueue() override {
    const std::lock_guard lock(executor_.mutex_);
    std::erase(executor_.queues_, this);
  }

  void submit(std::unique_ptr<Task> task) override {
    constexpr size_t kCapacity = 4096;
    if (push({.task = std::move(task)}) < kCapacity) return;
    executor_.run_until([this] { return items.size() <= kCapacity / 2; });
  }
  bool run_if_idle(Task& /*task*/) override { return false; }
  void run_here(Task& task) override {
    const bool was_idle = inner->idle();
    inner->run_here(task);
    // A GPU that was still at it would make the next choice depend on timing.
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (was_idle && !inner->idle() && std::chrono::steady_clock::now() < deadline)
      std::this_thread::yield();
  }
  void fill(void* address, size_t bytes, uint8_t value) override { inner->fill(address, bytes, value); }
  std::shared_ptr<Fence> fence(bool timed) override {
    auto fence = std::make_shared<DeferredFence>(executor_);
    if (idle()) {
      fence->resolve(inner->fence(timed));
    } else {
      push({.to_resolve = fence, .timed = timed});
    }
    return fence;
  }
  void wait_for(std::shared_ptr<Fence> fence) override {
    push({.to_await = std::static_pointer_cast<DeferredFence>(std::move(fence))});
  }
  bool idle() const override {
    const std::lock_guard lock(executor_.mutex_);
    return items.empty() && !running && inner->idle();
  }
  bool used() const override { return used_; }

  // Passes the markers at the front that are due. Needs the mutex.
  bool pass_markers() {
    const size_t before = items.size();
    for (; !items.empty() && !items.front().task && !running && inner->idle(); items.pop_front()) {
      const Item& marker = items.front();
      if (marker.to_resolve) {
        marker.to_resolve->resolve(inner->fence(marker.timed));
        continue;
      }
      if (!marker.to_await->reached()) break;
      // The fence has been reached, so this only hands on a failure.
      inner->wait_for(marker.to_await->inner);
      while (!inner->idle()) std::this_thread::yield();
    }
    return items.size() < before;
  }

  const std::unique_ptr<Queue> inner;
  std::deque<Item> items;
  bool running = false;
  uint64_t weight = 1;

 private:
  size_t push(Item item) {
    const std::lock_guard lock(executor_.mutex_);
    if (!used_.exchange(true)) executor_.queues_.push_back(this);
    if (item.task && item.task->may_block) item.blocking_turn = executor_.blocking_launched_++;
    items.push_back(std::move(item));
    return items.size();
  }

  ShuffledExecutor& executor_;
  std::atomic<bool> used_{false};
};

ShuffledExecutor::ShuffledExecutor(std::unique_ptr<Executor> inner, uint64_t seed)
    : inner_(std::move(inner)), random_(seed), watcher_([this] { watch_for_stalls(); }) {}

ShuffledExecutor::~ShuffledExecutor() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  watcher_.join();
}

std::unique_ptr<Queue> ShuffledExecutor::make_queue(int device, int priority) {
  return std::make_unique<DeferredQueue>(*this, inner_->make_queue(device, priority));
}

// Speeds that differ by orders of magnitude let one stream fall a long chain of work behind another.
void ShuffledExecutor::draw_weights() {
  for (DeferredQueue* queue : queues_) queue->weight = 1ULL << (3 * (random_() % 8));
}

ShuffledExecutor::DeferredQueue* ShuffledExecutor::choose() {
  DeferredQueue* chosen = nullptr;
  // Goes if nothing else can, since the task whose turn it is may be behind one that waits for it.
  DeferredQueue* out_of_turn = nullptr;
  uint64_t total = 0;
  for (DeferredQueue* queue : queues_) {
    if (queue->items.empty() || !queue->inner->idle()) continue;
    const DeferredQueue::Item& next = queue->items.front();
    if (!next.task) continue;
    if (next.task->may_block && next.blocking_turn > blocking_started_) {
      if (out_of_turn == nullptr || next.blocking_turn < out_of_turn->items.front().blocking_turn)
        out_of_turn = queue;
      continue;
    }
    total += queue->weight;
    if (random_() % total < queue->weight) chosen = queue;
  }
  return chosen != nullptr ? chosen : out_of_turn;
}

bool ShuffledExecutor::step(std::unique_lock<std::mutex>& lock) {
  if (std::ranges::count_if(queues_, &DeferredQueue::pass_markers) > 0) return true;
  DeferredQueue* queue = task_running_ ? nullptr : choose();
  if (queue == nullptr) return false;
  std::unique_ptr<Task> task = std::move(queue->items.front().task);
  queue->items.pop_front();
  blocking_started_ += task->may_block ? 1 : 0;
  task_running_ = queue->running = true;
  lock.unlock();

  const bool may_block = task->may_block;
  if (may_block || !queue->inner->run_if_idle(*task)) queue->inner->submit(std::move(task));
  task.reset();
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!queue->inner->idle() && !(may_block && std::chrono::steady_clock::now() > deadline)) {
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

  lock.lock();
  task_running_ = queue->running = false;
  ++steps_;
  return true;
}

void ShuffledExecutor::run_until(const std::function<bool()>& done) {
  {
    const std::lock_guard lock(mutex_);
    if (done()) return;
    draw_weights();
  }
  wait_interruptibly([&] {
    std::unique_lock lock(mutex_);
    const auto pause = std::chrono::steady_clock::now() + kInterruptPeriod;
    while (!done() && std::chrono::steady_clock::now() < pause) {
      if (!step(lock)) changed_.wait_for(lock, std::chrono::microseconds(200));
    }
    return done();
  });
}

void ShuffledExecutor::run_some() {
  std::unique_lock lock(mutex_);
  draw_weights();
  for (uint64_t count = 1 + random_() % 8; count > 0 && step(lock);) --count;
}

void ShuffledExecutor::watch_for_stalls() {
  std::unique_lock lock(mutex_);
  while (true) {
    const uint64_t steps = steps_;
    const uint64_t launched = blocking_launched_;
    if (changed_.wait_for(lock, kPatience, [this] { return stopping_; })) return;
    if (steps != steps_) continue;
    while (blocking_started_ < launched && step(lock)) {
    }
  }
}

}  // namespace anypu::runtime
