#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "runtime/memory/promises.h"

namespace anypu::runtime {

// Bytes that this process could still touch: the machine's available memory, or less under a cgroup's limit.
uint64_t available_host_memory();

// Anonymous mappings that are committed when touched, and refused if touching them all could not succeed,
// those of other processes included. Each is a mapping of its own, so that it can be protected or replaced by
// a shared one in place. Thread-safe.
class HostMemory {
 public:
  explicit HostMemory(std::function<uint64_t()> available = available_host_memory,
                      const std::string& shared_file = "/proc/meminfo")
      : available_(std::move(available)), promises_(shared_file) {}

  // For a dry run, which touches few pages: nothing is refused, and no page is huge. Call it before the rest.
  void expect_little_use() { is_sparse_ = true; }

  // Null if the host cannot back it. A forked child inherits the mapping only if `inherited`.
  void* map(size_t bytes, bool inherited);
  void unmap(void* address);

  // Addresses that fault until their pages are mapped. Null if the process should hold no more.
  void* reserve(size_t bytes);
  void release(void* address, size_t bytes);
  // False if the host cannot back them.
  bool map_pages(char* address, size_t bytes, size_t page_size);
  void unmap_pages(char* address, size_t bytes);

 private:
  void* map_aligned(size_t bytes, int protection) const;
  void publish(uint64_t bytes) const { promises_.publish(is_sparse_ ? 0 : bytes); }
  bool has_room_for(size_t bytes) const;
  uint64_t untouched_bytes() const;

  const std::function<uint64_t()> available_;
  const Promises promises_;
  bool is_sparse_ = false;
  std::mutex mutex_;
  std::map<void*, size_t> mappings_;
  uint64_t mapped_bytes_ = 0;
  uint64_t reserved_bytes_ = 0;
};

}  // namespace anypu::runtime
