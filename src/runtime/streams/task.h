#pragma once

#include <memory>
#include <utility>

#include "base/interrupt.h"

namespace anypu::runtime {

// A piece of device work. It may be run and destroyed on any thread, so it holds memory, never Python
// objects.
class Task {
 public:
  Task() = default;
  Task(Task&&) = default;
  virtual ~Task() = default;
  // An exception becomes the stream's failure.
  virtual void run() = 0;

  // Shown in errors. Must outlive the process's streams, as a literal does.
  const char* name = "";
  // It waits for something outside the process's streams, as a collective does for other ranks.
  bool may_block = false;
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
