#include "runtime/memory/host_memory.h"

#include <algorithm>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

#include "base/system.h"

namespace anypu::runtime {
namespace {

constexpr size_t kHugePage = 2U << 20;

void* map_huge_pages(size_t bytes) {
  // Map more and trim it, to start on a huge page.
  void* raw = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (raw == MAP_FAILED) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(raw) % kHugePage;
  char* start = static_cast<char*>(raw) + lead;
  if (lead > 0) munmap(raw, lead);
  munmap(start + bytes, kHugePage - lead);

  madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

}  // namespace

uint64_t available_host_memory() { return machine_memory().available.value_or(INT64_MAX); }

void* HostMemory::map(size_t bytes, bool inherited) {
  const std::lock_guard lock(mutex_);
  // Published first, so that of two processes that ask at once, one sees the other.
  promises_.publish(mapped_bytes_ + bytes);
  void* start = has_room_for(bytes) ? map_huge_pages(bytes) : nullptr;
  if (start == nullptr) {
    promises_.publish(mapped_bytes_);
    return nullptr;
  }
  // Otherwise every page would be copied on its next write for as long as a DataLoader worker lives.
  if (!inherited) madvise(start, bytes, MADV_DONTFORK);
  mappings_[start] = bytes;
  mapped_bytes_ += bytes;
  return start;
}

void HostMemory::unmap(void* address) {
  const std::lock_guard lock(mutex_);
  const size_t bytes = mappings_.at(address);
  mappings_.erase(address);
  mapped_bytes_ -= bytes;
  munmap(address, bytes);
  promises_.publish(mapped_bytes_);
}

bool HostMemory::has_room_for(size_t bytes) const {
  const uint64_t available = available_();
  // Counting pages is slow, so it is done only when the pessimistic sum does not fit.
  return bytes + mapped_bytes_ + promises_.mapped_by_others() <= available ||
         bytes + untouched_bytes() + promises_.untouched_by_others() <= available;
}

uint64_t HostMemory::untouched_bytes() const {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  uint64_t untouched = 0;
  std::vector<unsigned char> resident;
  for (const auto& [address, bytes] : mappings_) {
    resident.assign(bytes / page, 0);
    mincore(address, bytes, resident.data());
    untouched += page * std::ranges::count_if(resident, [](unsigned char flags) { return (flags & 1) == 0; });
  }
  return untouched;
}

}  // namespace anypu::runtime
