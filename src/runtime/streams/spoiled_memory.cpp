#include "runtime/streams/spoiled_memory.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

namespace anypu::runtime {
namespace {

struct Spoil {
  const char* begin;
  const char* end;
  // What the stream raises, and the first failure of the chain, which messages name.
  std::shared_ptr<Failure> failure;
  std::shared_ptr<Failure> origin;
  bool outlasts_raising;

  bool has_lapsed() const { return !outlasts_raising && failure->raised; }
};

std::atomic<bool> something_spoiled{false};
constinit thread_local const std::shared_ptr<Failure>* pending_here = nullptr;
std::mutex spoils_mutex;
auto& spoils = *new std::multimap<AllocationId, Spoil>();

class PendingScope {
 public:
  explicit PendingScope(const std::shared_ptr<Failure>& pending)
      : is_set_(pending && pending_here == nullptr) {
    if (is_set_) pending_here = &pending;
  }
  ~PendingScope() {
    if (is_set_) pending_here = nullptr;
  }
  PendingScope(const PendingScope&) = delete;

 private:
  const bool is_set_;
};

// Its failure is null if the task reads nothing spoiled.
Spoil spoiled_input(Task& task) {
  if (!any_memory_spoiled()) return {};
  const std::lock_guard lock(spoils_mutex);
  for (const Touch& touch : task.touches()) {
    for (auto [entry, end] = spoils.equal_range(touch.allocation); touch.reads && entry != end; ++entry) {
      const Spoil& spoil = entry->second;
      if (spoil.begin < touch.end && touch.begin < spoil.end && !spoil.has_lapsed()) return spoil;
    }
  }
  return {};
}

void spoil_results(Task& task, const std::shared_ptr<Failure>& failure,
                   const std::shared_ptr<Failure>& origin) {
  const std::lock_guard lock(spoils_mutex);
  for (const Touch& touch : task.touches()) {
    if (!touch.writes) continue;
    const Spoil spoil{touch.begin, touch.end, failure, origin, !touch.reads && touch.dense};
    // A weight that every step fails to update must not collect an entry a step.
    auto [entry, end] = spoils.equal_range(touch.allocation);
    while (entry != end) {
      const Spoil& old = entry->second;
      const bool replaced =
          old.begin == spoil.begin && old.end == spoil.end && old.outlasts_raising == spoil.outlasts_raising;
      entry = replaced || old.has_lapsed() ? spoils.erase(entry) : std::next(entry);
    }
    spoils.emplace(touch.allocation, spoil);
    something_spoiled = true;
  }
}

std::shared_ptr<Failure> failure_of_reading(const Task& task, const Spoil& spoil) {
  if (!spoil.failure->raised) return spoil.failure;
  return Failure::make(std::string(task.name) + " reads a result that was never computed, since " +
                       spoil.origin->message);
}

std::shared_ptr<Failure> attempt_after_failure(Task& task, const std::shared_ptr<Failure>& pending,
                                               const TaskRunner& runner) {
  const Spoil input = spoiled_input(task);
  if (!input.failure && !(pending && task.stops_at_failure)) {
    const PendingScope scope(pending);
    runner ? runner(task) : task.run();
    note_overwritten(task);
    return nullptr;
  }
  std::shared_ptr<Failure> failure = pending ? pending : failure_of_reading(task, input);
  const std::shared_ptr<Failure>& origin = input.failure ? input.origin : pending;
  task.cancel(origin->message);
  spoil_results(task, failure, origin);
  return failure;
}

}  // namespace

bool any_memory_spoiled() { return something_spoiled.load(std::memory_order_relaxed); }

std::shared_ptr<Failure> attempt(Task& task, const std::shared_ptr<Failure>& pending,
                                 const TaskRunner& runner) {
  try {
    if (pending || any_memory_spoiled()) [[unlikely]]
      return attempt_after_failure(task, pending, runner);
    runner ? runner(task) : task.run();
    return nullptr;
  } catch (const InnerFailure& inner) {
    return inner.failure;
  } catch (const std::exception& error) {
    const auto origin = Failure::make(std::string(task.name) + " failed on the device: " + error.what());
    spoil_results(task, pending ? pending : origin, origin);
    return pending ? pending : origin;
  }
}

std::shared_ptr<Failure> pending_failure() { return pending_here != nullptr ? *pending_here : nullptr; }

void refuse_spoiled_inputs(Task& task) {
  const Spoil input = spoiled_input(task);
  if (!input.failure) return;
  task.cancel(input.origin->message);
  // Another thread may be first to raise the failure that is pending.
  while (true) failure_of_reading(task, input)->raise_once();
}

void note_overwritten(Task& task) {
  if (!any_memory_spoiled()) return;
  const std::lock_guard lock(spoils_mutex);
  for (const Touch& touch : task.touches()) {
    if (!touch.writes || touch.reads) continue;
    std::vector<Spoil> remains;
    const auto [first, last] = spoils.equal_range(touch.allocation);
    for (auto entry = first; entry != last; ++entry) {
      Spoil before = entry->second, after = entry->second;
      before.end = std::min(before.end, touch.begin);
      after.begin = std::max(after.begin, touch.end);
      for (const Spoil& part : {before, after}) {
        if (part.begin < part.end) remains.push_back(part);
      }
    }
    spoils.erase(first, last);
    for (Spoil& part : remains) spoils.emplace(touch.allocation, std::move(part));
  }
  something_spoiled = !spoils.empty();
}

void forget_spoiled_memory(int device, std::span<const AllocationId> live) {
  const std::lock_guard lock(spoils_mutex);
  std::erase_if(spoils, [&](const auto& entry) {
    return entry.second.has_lapsed() ||
           (entry.first.device == device && !std::ranges::binary_search(live, entry.first));
  });
  something_spoiled = !spoils.empty();
}

}  // namespace anypu::runtime
