#include "runtime/memory/workspace.h"

#include <sys/mman.h>
#include <unistd.h>

namespace anypu::runtime {

Workspace::Workspace(size_t capacity)
    : capacity_(capacity),
      start_(static_cast<char*>(mmap(nullptr, capacity, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  if (start_ == MAP_FAILED) capacity_ = 0;
  madvise(start_, capacity_, MADV_HUGEPAGE);
  // Otherwise every page would be copied on its next write for as long as a DataLoader worker lives.
  madvise(start_, capacity_, MADV_WIPEONFORK);
}

Workspace::~Workspace() { munmap(start_, capacity_); }

void* Workspace::allocate(size_t bytes) {
  if (bytes == 0 || bytes > capacity_) return nullptr;
  const size_t size = (bytes + 63) / 64 * 64;
  const std::lock_guard lock(mutex_);
  size_t offset = 0;
  for (auto next = taken_.begin(); next != taken_.end() && next->first - offset < size; ++next)
    offset = next->second;
  if (size > capacity_ - offset) return nullptr;
  taken_[offset] = offset + size;
  return start_ + offset;
}

void Workspace::free(void* address) {
  const std::lock_guard lock(mutex_);
  taken_.erase(static_cast<char*>(address) - start_);
}

void Workspace::trim() {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const std::lock_guard lock(mutex_);
  const size_t kept = taken_.empty() ? 0 : (taken_.rbegin()->second + page - 1) / page * page;
  if (kept < capacity_) madvise(start_ + kept, capacity_ - kept, MADV_DONTNEED);
}

}  // namespace anypu::runtime
