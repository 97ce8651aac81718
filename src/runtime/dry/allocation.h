#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

namespace anypu::runtime {

// A result takes the last of its operands' in this order.
enum class Certainty : uint8_t {
  kKnown,
  // Made up, or computed from what was.
  kUnknown,
  // Made up to load experts evenly, or computed from that, so fit to decide a shape.
  kEven,
};

enum class MemoryKind : uint8_t { kWeights, kGradients, kOptimizerState, kActivations, kBuffers };

// In a dry run, only a tensor this small holds values. Indices and masks decide shapes, so they may be
// larger.
inline constexpr size_t kMostValueBytes = size_t{1} << 20;
inline constexpr size_t kMostIndexBytes = size_t{64} << 20;

// One handing out of device memory in a dry run. Queued work keeps it past its free. Thread-safe.
class DryAllocation {
 public:
  struct Origin {
    int device;
    char* address;
    size_t requested;
    // Of its block, which is what the statistics count.
    size_t size;
    // Never freed.
    const char* line;
  };

  DryAllocation(Origin origin, MemoryKind guess) : origin(origin), kind(guess) {}

  // These two are for work on a stream, and take offsets.
  Certainty certainty(size_t begin, size_t end) const;
  // Bytes in between keep their values unless it is `dense`. Returns whether this is the first write.
  bool note_write(size_t begin, size_t end, bool dense, Certainty certainty);

  const Origin origin;

  // The ledger's mutex guards these.
  MemoryKind kind;
  bool is_labelled = false;
  uint64_t ordinal = 0;
  // What a card's attention would keep for as long as this lives.
  int64_t companion_bytes = 0;
  // Its first use decides the second.
  bool is_used = false;
  bool holds_values = false;

 private:
  Certainty certainty_locked(size_t begin, size_t end) const;

  mutable std::mutex mutex_;
  bool is_written_ = false;
  // Each holds from its offset to the next.
  std::map<size_t, Certainty> runs_{{0, Certainty::kKnown}};
};

// Sets bytes of private memory to zero, and gives back the pages that lie wholly within them.
void zero_lazily(char* first, size_t bytes);

}  // namespace anypu::runtime
