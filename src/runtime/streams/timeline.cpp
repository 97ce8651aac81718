#include "runtime/streams/timeline.h"

#include <utility>

namespace anypu::runtime {

void Timeline::add(const Span& span) {
  const std::lock_guard lock(mutex_);
  spans_.push_back(span);
}

std::vector<Timeline::Span> Timeline::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(spans_, {});
}

}  // namespace anypu::runtime
