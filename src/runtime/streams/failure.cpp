#include "runtime/streams/failure.h"

#include <mutex>

#include "base/error.h"

namespace anypu::runtime {
namespace {

void (*failure_thrower)(const std::string& message) = nullptr;
std::mutex failures_mutex;
auto& failure_count = *new std::pair<int64_t, std::string>();

}  // namespace

std::shared_ptr<Failure> Failure::make(std::string message) {
  auto failure = std::make_shared<Failure>();
  failure->message = message;
  const std::lock_guard lock(failures_mutex);
  failure_count = {failure_count.first + 1, std::move(message)};
  return failure;
}

void Failure::raise_once() {
  if (raised.exchange(true)) return;
  const std::string text = message +
                           "\nThe error arose after the call had returned. Set ASCEND_LAUNCH_BLOCKING=1 to "
                           "raise it at the call." +
                           error_line(ErrorModule::kPta, ErrorCode::kAcl);
  if (failure_thrower != nullptr) failure_thrower(text);
  throw DeviceFailure(text);
}

void set_failure_thrower(void (*thrower)(const std::string& message)) { failure_thrower = thrower; }

std::pair<int64_t, std::string> failures() {
  const std::lock_guard lock(failures_mutex);
  return failure_count;
}

}  // namespace anypu::runtime
