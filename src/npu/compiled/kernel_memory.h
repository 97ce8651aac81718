#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/sanitizer/ordering.h"

namespace anypu::npu {

struct Extent {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool holds(uintptr_t address, size_t bytes) const {
    return address >= begin && address <= end && end - address >= bytes;
  }
};

// The memory that one run of an interpreted kernel may reach. Every load and store goes through it.
struct Reach {
  struct Argument {
    const char* name;
    Extent storage;
    uintptr_t first;
  };

  int device = 0;
  std::vector<Argument> arguments;
  // The blocks that were live at the launch, in address order. By the run the host may have freed some.
  std::vector<Extent> live_blocks;
  bool knows_live_blocks = false;
};

// Checks a kernel's accesses and carries them out. A pointer that came from an argument must stay within that
// tensor's storage. One that the kernel made from a number must lie in a live block, or where those are not
// known in memory that is mapped. A violation throws std::out_of_range before any lane is touched.
class KernelMemory {
 public:
  static constexpr int kFromNumber = -1;

  // One address for each element of a block.
  struct Lanes {
    std::span<const uint64_t> addresses;
    // Null if all are active.
    const bool* mask;
    size_t item_size;
    // An index into Reach::arguments, or kFromNumber.
    int argument;
  };

  KernelMemory(const Reach& reach, bool records) : reach_(reach), records_(records) {}

  // Inactive lanes keep their values.
  void load(const Lanes& lanes, char* values);
  void store(const Lanes& lanes, const char* values);
  // For an atomic operation, which the caller carries out.
  void admit_update(const Lanes& lanes) { admit(lanes, true); }

  bool followed_numbers() const { return followed_numbers_; }
  bool wrote(size_t argument) const { return written_.size() > argument && written_[argument]; }
  // The exact bytes that it has read and written in each block. Empty unless it records.
  std::vector<runtime::Use> uses();

 private:
  struct Touched {
    uintptr_t block;
    bool writes;
    uintptr_t begin;
    uintptr_t end;

    auto operator<=>(const Touched&) const = default;
  };

  void admit(const Lanes& lanes, bool writes);
  // Empty if the address is out of reach.
  Extent extent_around(uintptr_t address, size_t bytes) const;
  [[noreturn]] void refuse(const Lanes& lanes, size_t lane, bool writes) const;
  void record(const Touched& touched);
  void merge_records();

  const Reach& reach_;
  const bool records_;
  bool followed_numbers_ = false;
  std::vector<bool> written_;
  std::vector<Touched> touched_;
  size_t merged_size_ = 0;
};

}  // namespace anypu::npu
