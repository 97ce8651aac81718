#pragma once

#include <cstddef>
#include <map>
#include <mutex>

namespace anypu::runtime {

// Memory for kernels' large temporaries, which malloc would give back to the system and fault in again for
// every kernel. It always hands out the lowest free range, so it touches little more than was ever in use at
// once. Thread-safe.
class Workspace {
 public:
  explicit Workspace(size_t capacity);
  Workspace(const Workspace&) = delete;
  ~Workspace();

  // Aligned to a cache line. Null if there is no room.
  void* allocate(size_t bytes);
  void free(void* address);
  bool owns(const void* address) const { return address >= start_ && address < start_ + capacity_; }
  // Returns the pages above the highest allocation to the system.
  void trim();

 private:
  size_t capacity_;
  char* start_;
  std::mutex mutex_;
  // From each allocation's offset to its end.
  std::map<size_t, size_t> taken_;
};

}  // namespace anypu::runtime
