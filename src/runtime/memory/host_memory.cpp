#include "runtime/memory/host_memory.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

namespace anypu::runtime {
namespace {

constexpr size_t kHugePage = 2U << 20;

// The number after `key` in a file of "key number" lines, or the file's first number if the key is empty.
std::optional<uint64_t> read_figure(const std::filesystem::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  uint64_t value = 0;
  if (file >> value) return value;
  return std::nullopt;
}

struct CgroupFiles {
  const char* line_marker;
  const char* root;
  const char* limit;
  const char* usage;
  const char* reclaimable;
};

// The least room under the limits of this process's group and its ancestors.
uint64_t cgroup_room(const CgroupFiles& files) {
  std::filesystem::path group = "/";
  std::ifstream membership("/proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    const size_t marker = line.find(files.line_marker);
    if (marker != std::string::npos) group = line.substr(line.find('/', marker));
  }
  uint64_t room = UINT64_MAX;
  for (;; group = group.parent_path()) {
    const auto folder = files.root / group.relative_path();
    if (const auto limit = read_figure(folder / files.limit)) {
      const uint64_t usage = read_figure(folder / files.usage).value_or(0);
      const uint64_t cache = read_figure(folder / "memory.stat", files.reclaimable).value_or(0);
      room = std::min(room, *limit - std::min(*limit, usage - std::min(usage, cache)));
    }
    if (!group.has_relative_path()) return room;
  }
}

}  // namespace

uint64_t available_host_memory() {
  const auto kibibytes = read_figure("/proc/meminfo", "MemAvailable:");
  return std::min({kibibytes ? *kibibytes << 10 : UINT64_MAX,
                   cgroup_room({"::/", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"}),
                   cgroup_room({":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                "memory.usage_in_bytes", "total_inactive_file"})});
}

void* HostMemory::map(size_t bytes, bool inherited) {
  const std::lock_guard lock(mutex_);
  const uint64_t available = available_();
  // Counting pages is slow, so it is done only when the pessimistic sum does not fit.
  if (bytes + mapped_bytes_ > available && bytes + untouched_bytes() > available) return nullptr;

  // Map more and trim it, to start on a huge page.
  void* raw = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (raw == MAP_FAILED) return nullptr;
  const size_t lead = -reinterpret_cast<uintptr_t>(raw) % kHugePage;
  char* start = static_cast<char*>(raw) + lead;
  if (lead > 0) munmap(raw, lead);
  munmap(start + bytes, kHugePage - lead);

  madvise(start, bytes, MADV_HUGEPAGE);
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
