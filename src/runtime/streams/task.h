#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "base/interrupt.h"

namespace anypu::runtime {

// Names one handing out of a block of device memory. The number is 0 for other memory.
struct AllocationId {
  int device = 0;
  uint64_t number = 0;

  auto operator<=>(const AllocationId&) const = default;
};

// Device memory that a task uses, from its first byte to just past its last.
struct Touch {
  AllocationId allocation;
  const char* begin;
  const char* end;
  bool reads;
  bool writes;
  // It uses every byte between the two.
  bool dense;
};

// A piece of device work. It may be run and destroyed on any thread.
class Task {
 public:
  Task() = default;
  Task(const Task&) = default;
  Task(Task&&) = default;
  virtual ~Task() = default;
  // An exception becomes the stream's failure.
  virtual void run() = 0;
  // Called in the place of `run`, when a failure keeps the task from running. See Note [Spoiled memory].
  virtual void cancel(const std::string& /*why*/) {}
  virtual std::span<const Touch> touches() { return {}; }

  // Shown in errors. Must outlive the process's streams, as a literal does.
  const char* name = "";
  // It waits for something outside the process's streams, as a collective does for other ranks.
  bool may_block = false;
  // It is cancelled by any failure before it on its stream that has not been raised, whatever memory it uses.
  bool stops_at_failure = false;
};

template <typename Function>
std::unique_ptr<Task> make_task(Function function) {
  struct FunctionTask final : Task {
    explicit FunctionTask(Function&& body) : body(std::move(body)) {}
    void run() override { body(); }
    Function body;
  };
  return std::make_unique<FunctionTask>(std::move(function));
}

}  // namespace anypu::runtime
