#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "base/descriptor.h"

namespace anypu::collectives {

// Shared memory without a name: it is reached only through a descriptor, does not count against /dev/shm,
// and disappears with its last user, however that ends. Failures throw std::system_error.
class Segment {
 public:
  // Zero-filled. Touch only what has been reserved.
  static Descriptor create(size_t bytes);
  // Ranks of one process get the same mapping, which lets ThreadSanitizer follow their accesses.
  static std::shared_ptr<Segment> attach(Descriptor file, size_t bytes);

  Segment(Descriptor file, size_t bytes);
  Segment(const Segment&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  int descriptor() const { return file_.get(); }

  // Backs a range with pages now, so that a shortage is an exception instead of SIGBUS later.
  void reserve(const std::byte* start, size_t bytes) const;

  // A claim is a record lock: the kernel drops it when the process dies, and forked children lack it.
  void claim(int rank);
  bool is_claimed(int rank) const;

 private:
  Descriptor file_;
  // Closing any descriptor of a file would drop this process's locks on it.
  std::vector<Descriptor> duplicates_;
  std::vector<int> claimed_here_;
  std::byte* data_;
  size_t size_;
};

}  // namespace anypu::collectives
