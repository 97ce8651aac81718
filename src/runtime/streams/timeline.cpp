#include "runtime/streams/timeline.h"

#include <utility>

namespace anypu::runtime {

std::unique_ptr<Task> Timeline::timed(std::unique_ptr<Task> task, Span span) {
  const bool may_block = task->may_block;
  auto wrapper = make_task([timeline = shared_from_this(), task = std::move(task), span]() mutable {
    span.start = std::chrono::system_clock::now();
    task->run();
    span.end = std::chrono::system_clock::now();
    timeline->add(span);
  });
  wrapper->name = span.name;
  wrapper->may_block = may_block;
  return wrapper;
}

void Timeline::add(const Span& span) {
  const std::lock_guard lock(mutex_);
  spans_.push_back(span);
}

std::vector<Timeline::Span> Timeline::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(spans_, {});
}

}  // namespace anypu::runtime
