#include "runtime/memory/host_memory.h"

#include <algorithm>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

#include "base/system.h"

namespace anypu::runtime {
namespace {

constexpr size_t kHugePage = 2U << 20;

constexpr int kPrivateMapping = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
// A process has 128 TiB of addresses, and everything else needs some too.
constexpr uint64_t kMostReservedBytes = uint64_t{16} << 40;

}  // namespace

void* HostMemory::map_aligned(size_t bytes, int protection) const {
  // Map more and trim it, to start on a huge page.
  void* raw = mmap(nullptr, bytes + kHugePage, protection, kPrivateMapping, -1, 0);
  if (raw == MAP_FAILED) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(raw) % kHugePage;
  char* start = static_cast<char*>(raw) + lead;
  if (lead > 0) munmap(raw, lead);
  munmap(start + bytes, kHugePage - lead);

  madvise(start, bytes, is_sparse_ ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  return start;
}

uint64_t available_host_memory() { return machine_memory().available.value_or(INT64_MAX); }

void* HostMemory::map(size_t bytes, bool inherited) {
  const std::lock_guard lock(mutex_);
  // Published first, so that of two processes that ask at once, one sees the other.
  publish(mapped_bytes_ + bytes);
  void* start = has_room_for(bytes) ? map_aligned(bytes, PROT_READ | PROT_WRITE) : nullptr;
  if (start == nullptr) {
    publish(mapped_bytes_);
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
  publish(mapped_bytes_);
}

void* HostMemory::reserve(size_t bytes) {
  const std::lock_guard lock(mutex_);
  void* start = reserved_bytes_ + bytes <= kMostReservedBytes ? map_aligned(bytes, PROT_NONE) : nullptr;
  if (start == nullptr) return nullptr;
  madvise(start, bytes, MADV_DONTFORK);
  reserved_bytes_ += bytes;
  return start;
}

void HostMemory::release(void* address, size_t bytes) {
  const std::lock_guard lock(mutex_);
  munmap(address, bytes);
  reserved_bytes_ -= bytes;
}

bool HostMemory::map_pages(char* address, size_t bytes, size_t page_size) {
  const std::lock_guard lock(mutex_);
  publish(mapped_bytes_ + bytes);
  if (!has_room_for(bytes) || mprotect(address, bytes, PROT_READ | PROT_WRITE) != 0) {
    publish(mapped_bytes_);
    return false;
  }
  for (size_t offset = 0; offset < bytes; offset += page_size) mappings_[address + offset] = page_size;
  mapped_bytes_ += bytes;
  return true;
}

void HostMemory::unmap_pages(char* address, size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto first = mappings_.lower_bound(address), end = mappings_.lower_bound(address + bytes);
  // A page that was shared lies in a file, which would keep its memory. This does nothing to the others.
  for (auto page = first; page != end; ++page) madvise(page->first, page->second, MADV_REMOVE);
  mappings_.erase(first, end);
  // Replacing them drops their memory, and no other mapping can slip in between.
  if (mmap(address, bytes, PROT_NONE, kPrivateMapping | MAP_FIXED, -1, 0) != MAP_FAILED) {
    madvise(address, bytes, is_sparse_ ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
    madvise(address, bytes, MADV_DONTFORK);
  }
  mapped_bytes_ -= bytes;
  publish(mapped_bytes_);
}

bool HostMemory::has_room_for(size_t bytes) const {
  if (is_sparse_) return true;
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
