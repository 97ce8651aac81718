#pragma once

#include <map>
#include <vector>

#include "runtime/sanitizer/race.h"

namespace anypu::runtime {

// A use of a freed tensor, which whoever gets its memory next has to come after.
struct Leftover {
  Race::Kind kind;
  PastUse use;
  const char* allocation_site;
};

// The stream and size class whose allocations can receive a freed block.
using Pool = std::pair<const Stream*, bool>;

// Remembers the unfinished uses of freed memory. Not thread-safe.
//
// A use on another stream than the block's own counts against every later allocation from the pool: whether
// the very same bytes come back is luck, and a card has other luck. A use on the block's own stream is what
// stream order is for, and counts only against the next owner of those bytes.
class FreedMemory {
 public:
  explicit FreedMemory(const Ordering& ordering) : ordering_(ordering) {}

  void add(const Region& block, Pool pool, const std::vector<Leftover>& leftovers);
  // What a new block inherits.
  std::vector<Leftover> take(const Region& block, Pool pool);
  // For a race that has been reported.
  void forget(const LaunchStamp& launch);
  // For a device that has been drained.
  void clear_device(int device);

 private:
  struct Range {
    char* end;
    int device;
    std::vector<Leftover> leftovers;
  };

  // Keeps only each stream's latest use, since whatever follows that follows the others.
  void merge(std::vector<Leftover>& into, const Leftover& leftover) const;

  const Ordering& ordering_;
  std::map<char*, Range> ranges_;
  std::map<Pool, std::vector<Leftover>> pools_;
};

}  // namespace anypu::runtime
