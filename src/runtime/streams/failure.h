#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

namespace anypu::runtime {

// An error of queued work. The queues that inherit it share it, so that it is raised once.
struct Failure {
  // Counts it too.
  static std::shared_ptr<Failure> make(std::string message);
  // Throws DeviceFailure, or the interpreter's own type, unless it has been raised before.
  void raise_once();

  std::string message;
  std::atomic<bool> raised{false};
};

struct DeviceFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// For a task that runs others, to hand its queue the failure of one of them.
struct InnerFailure : std::exception {
  explicit InnerFailure(std::shared_ptr<Failure> failure) : failure(std::move(failure)) {}
  const char* what() const noexcept override { return failure->message.c_str(); }

  std::shared_ptr<Failure> failure;
};

// Lets an interpreter throw a type of its own. Set once, before any work.
void set_failure_thrower(void (*thrower)(const std::string& message));

// How many failures there have been, and the text of the latest. Thread-safe.
std::pair<int64_t, std::string> failures();

}  // namespace anypu::runtime
