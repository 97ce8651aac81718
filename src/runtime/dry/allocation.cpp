#include "runtime/dry/allocation.h"

#include <algorithm>
#include <cstring>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

namespace anypu::runtime {

Certainty DryAllocation::certainty_locked(size_t begin, size_t end) const {
  Certainty last = Certainty::kKnown;
  for (auto run = std::prev(runs_.upper_bound(begin)); run != runs_.end() && run->first < end; ++run)
    last = std::max(last, run->second);
  return last;
}

Certainty DryAllocation::certainty(size_t begin, size_t end) const {
  const std::lock_guard lock(mutex_);
  return certainty_locked(begin, end);
}

bool DryAllocation::note_write(size_t begin, size_t end, bool dense, Certainty certainty) {
  const std::lock_guard lock(mutex_);
  if (!dense) certainty = std::max(certainty, certainty_locked(begin, end));
  const Certainty after = certainty_locked(end, end + 1);
  runs_.erase(runs_.lower_bound(begin), runs_.upper_bound(end));
  if (begin == 0 || certainty_locked(begin - 1, begin) != certainty) runs_[begin] = certainty;
  if (after != certainty) runs_[end] = after;
  return !std::exchange(is_written_, true);
}

void zero_lazily(char* first, size_t bytes) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t head = std::min(-reinterpret_cast<uintptr_t>(first) % page, bytes);
  const size_t whole = (bytes - head) / page * page;
  std::memset(first, 0, head);
  madvise(first + head, whole, MADV_DONTNEED);
  std::memset(first + head + whole, 0, bytes - head - whole);
}

}  // namespace anypu::runtime
