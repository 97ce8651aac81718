#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "runtime/dry/allocation.h"

namespace anypu::runtime {

// What a dry run knows of the devices' memory: who holds it now, and who did at the peak. Thread-safe.
class Ledger {
 public:
  using Entry = std::shared_ptr<DryAllocation>;
  // What a card takes, and the allocator here does not.
  enum class Outside : uint8_t { kWorkspace, kCollectives, kAttention };
  struct Shortage {
    const char* line;
    int64_t requested;
    int64_t lacking;
  };

  // It is never destroyed.
  static Ledger& of_process();

  // `reserved` is the device's, with this allocation.
  void add(const DryAllocation::Origin& origin, MemoryKind guess, int64_t reserved);
  Entry remove(const void* address);
  // Null for memory that is not the allocator's. The first use decides whether it holds values.
  Entry use(const void* address, bool as_indices);

  // See DryAllocation::companion_bytes.
  void add_companion(const void* address, int64_t bytes);
  // The first label stays.
  void label(const void* address, MemoryKind kind);
  // What outlives a step without a label is no activation.
  void end_step(int64_t steps);

  // What is live now stands for the peak, until a higher one comes.
  void note_shortage(int device, Shortage shortage, int64_t reserved);
  void add_outside(int device, Outside part, int64_t bytes);
  // Both texts are never freed.
  void note_unknown_read(const char* operation, const char* line);
  void count_launch() { launches_.fetch_add(1, std::memory_order_relaxed); }
  // The program has ended without an uncaught exception.
  void note_finished() { is_finished_ = true; }

  // The "dry_run" of a process in the JSON report.
  Json to_json(bool counts_outside) const;

 private:
  struct Account {
    int64_t allocated = 0;
    int64_t peak_allocated = 0;
    int64_t peak_reserved = 0;
    int64_t reserved_at_peak = 0;
    // Live at the peak were the live allocations up to this ordinal, and these others.
    uint64_t last_of_peak = 0;
    std::vector<Entry> freed_since_peak;
    std::map<Outside, int64_t> outside, peak_outside;
    int64_t shortages = 0;
    Shortage shortage{};
  };

  Entry find(const void* address) const;
  void mark_peak(Account& account, int64_t reserved) const;
  Json account_json(int device, const Account& account) const;

  mutable std::mutex mutex_;
  std::map<const void*, Entry> live_;
  std::map<int, Account> accounts_;
  std::map<std::pair<const char*, const char*>, int64_t> unknown_reads_;
  uint64_t allocations_ = 0;
  size_t index_bytes_ = 0;
  int64_t steps_ = 0;
  std::atomic<int64_t> launches_{0};
  std::atomic<bool> is_finished_{false};
};

}  // namespace anypu::runtime
