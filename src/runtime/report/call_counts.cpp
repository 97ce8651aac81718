#include "runtime/report/call_counts.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace anypu::runtime {
namespace {

bool only_moves_data(std::string_view operation) {
  return operation == "aten::copy_" || operation == "aten::item";
}

bool belongs_to_a_layer(std::string_view operation) {
  const std::string_view name = operation.substr(0, operation.find('.'));
  const auto has = [&](const char* part) { return name.find(part) != std::string_view::npos; };
  return name.ends_with("mm") ||
         std::ranges::any_of(std::array{"matmul", "convolution", "attention", "_backward", "replay"}, has);
}

// A step that threads lose between them does not matter, and this is quicker than an atomic addition.
void advance(std::atomic<int64_t>& figure) {
  figure.store(figure.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

}  // namespace

CallCounts& CallCounts::of_process() {
  static auto& counts = *new CallCounts();
  return counts;
}

void CallCounts::follow_environment() {
  const std::lock_guard lock(mutex_);
  settle_locked();
  tallies_.clear();
  if (const auto paths = variable("_ANYPU_TALLIES")) {
    for (const std::string_view path : split(*paths, '\n')) tallies_.emplace_back(path);
    want();
  }
  const std::string test = variable("_ANYPU_TEST").value_or("");
  if (std::exchange(test_, test) != test) ++tests_;
}

void CallCounts::follow_tests() {
  follow_environment();
  const std::lock_guard lock(mutex_);
  follows_tests_ = true;
}

void CallCounts::count(CallKind kind, const char* operation, const char* line, bool (*is_in_backward)()) {
  const uint64_t addresses = reinterpret_cast<uintptr_t>(operation) + 31 * reinterpret_cast<uintptr_t>(line);
  std::atomic<Counter*>& slot = recent_[(addresses * 0x9E3779B97F4A7C15 >> 40) % recent_.size()];
  Counter* counter = slot.load(std::memory_order_acquire);
  if (counter != nullptr && counter->operation == operation && counter->line == line) [[likely]] {
    counter->unsettled.fetch_add(1, std::memory_order_relaxed);
  } else {
    const std::lock_guard lock(mutex_);
    const size_t known = counters_.size();
    counter = &find_counter(kind, operation, line);
    ++counter->unsettled;
    slot.store(counter, std::memory_order_release);
    // So a process that is killed loses only counts.
    if (counters_.size() > known && !follows_tests_ && !tallies_.empty()) settle_locked();
  }
  if (counter->is_kernel) advance(kernels_);
  if (!counter->is_layer) return;
  advance(layers_);
  const bool is_backward = is_in_backward();
  if (!latest_layer_was_backward_.exchange(is_backward, std::memory_order_relaxed) && is_backward)
    advance(backward_passes_);
}

CallCounts::Counter& CallCounts::find_counter(CallKind kind, const char* operation, const char* line) {
  const auto [entry, is_new] = counters_.try_emplace({operation, line});
  Counter& counter = entry->second;
  if (!is_new) return counter;
  counter.kind = kind;
  counter.operation = operation;
  counter.line = line;
  counter.is_kernel = kind < CallKind::kCollective && !only_moves_data(operation);
  counter.is_layer = kind != CallKind::kSubstitute && belongs_to_a_layer(operation);
  return counter;
}

void CallCounts::add_to(Totals& totals, const Counter& counter, int64_t count) const {
  totals.calls[{counter.kind, counter.operation, counter.line, *counter.line != '\0' ? test_ : ""}] += count;
  if (!test_.empty() && counter.kind != CallKind::kSubstitute) totals.by_test[test_] += count;
}

void CallCounts::settle() {
  const std::lock_guard lock(mutex_);
  settle_locked();
}

void CallCounts::settle_locked() {
  std::vector<TalliedCalls> calls;
  for (auto& [addresses, counter] : counters_) {
    const int64_t count = counter.unsettled.exchange(0);
    if (count == 0) continue;
    add_to(settled_, counter, count);
    calls.push_back({counter.kind, counter.operation, count});
  }
  if (!calls.empty()) append_to_tallies(tallies_, test_, calls);
}

CallCounts::Totals CallCounts::totals() const {
  const std::lock_guard lock(mutex_);
  Totals totals = settled_;
  for (const auto& [addresses, counter] : counters_) {
    if (const int64_t count = counter.unsettled; count > 0) add_to(totals, counter, count);
  }
  return totals;
}

Progress CallCounts::progress() const { return {tests_, kernels_, layers_, backward_passes_}; }

}  // namespace anypu::runtime
