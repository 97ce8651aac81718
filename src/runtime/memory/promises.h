#pragma once

#include <cstdint>
#include <string>
#include <unistd.h>
#include <vector>

#include "base/descriptor.h"

namespace anypu::runtime {

// Note [Promised memory]: a mapping takes none of the machine's memory until it is touched, so ranks that
// each look only at what is available can all be promised the same bytes, and the kernel later kills one.
// Each process therefore publishes how much it has mapped, as the length of a read lock on a file that all of
// them see. Such a lock hinders nobody, and ends with its process.
class Promises {
 public:
  explicit Promises(const std::string& shared_file);

  void publish(uint64_t mapped_bytes) const;
  // What the other processes have mapped. This is quick.
  uint64_t mapped_by_others() const;
  // What those under the same limits have mapped beyond all the memory that they use. It is never too high.
  uint64_t untouched_by_others() const;

 private:
  struct Promise {
    int64_t process;
    uint64_t bytes;
  };
  void find_others(int64_t first_process, int64_t end_process, std::vector<Promise>& found) const;

  Descriptor file_;
  // A forked child has none of the mappings, and publishes nothing.
  const int64_t owner_ = getpid();
};

}  // namespace anypu::runtime
