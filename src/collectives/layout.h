#pragma once

#include <algorithm>
#include <atomic>
#include <sched.h>

#include "collectives/doorbell.h"
#include "collectives/types.h"

// What lies in a group's segment. Every structure starts as zero bytes. A host's segment has room for all
// ranks: the parts of those on other hosts are filled in by the Mirror.
namespace anypu::collectives {

// Ranks whose formats differ refuse to form a group.
inline constexpr int kFormatVersion = 2;
inline constexpr size_t kCacheLine = 64;

using Counter = std::atomic<uint64_t>;
static_assert(Counter::is_always_lock_free);

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// What all ranks must agree on in a collective.
struct CollectiveSignature {
  uint64_t count = 0;
  int32_t root = 0;
  Operation operation = Operation::kSetUp;
  DataType type = DataType::kBytes;
  Reduction reduction = Reduction::kNone;

  bool operator==(const CollectiveSignature&) const = default;
};

// Leads each of a rank's two buffers. A few bytes of data fit into the rest of its cache line.
struct StepHeader {
  Counter step;
  Counter reached;  // The collective's sequence number, times 256, plus its Operation.
  CollectiveSignature signature;
};

// In a collective with a size for each pair of ranks, one of these per peer follows the header.
struct PairCounts {
  uint64_t to_peer;
  uint64_t from_peer;
};

struct GroupState {
  Doorbell steps;
  alignas(kCacheLine) std::atomic<int> failed_by;  // 1 + the rank whose `failure` counts.
};

struct RankState {
  Doorbell mail;
  alignas(kCacheLine) std::atomic<bool> left;
  cpu_set_t cpus;
  char failure[4096];
};

// Bytes ever written to and read from a point-to-point ring.
struct RingState {
  alignas(kCacheLine) Counter written;
  alignas(kCacheLine) Counter read;
};

class SegmentLayout {
 public:
  SegmentLayout(size_t ranks, size_t buffer_bytes)
      : ranks_(ranks),
        slice_bytes_(round_up(std::max<size_t>(buffer_bytes / ranks, 1), kCacheLine)),
        payload_offset_(round_up(sizeof(StepHeader) + ranks * sizeof(PairCounts), kCacheLine)),
        buffer_stride_(round_up(payload_offset_ + payload_bytes(), 2 * kCacheLine)),
        ring_states_(sizeof(GroupState) + ranks * sizeof(RankState)),
        buffers_(round_up(ring_states_ + ranks * ranks * sizeof(RingState), 2 * kCacheLine)),
        rings_(buffers_ + 2 * ranks * buffer_stride_) {}

  void place_at(std::byte* base) { base_ = base; }

  // A buffer's payload divides into one slice for each rank.
  size_t slice_bytes() const { return slice_bytes_; }
  size_t payload_bytes() const { return slice_bytes_ * ranks_; }
  size_t payload_offset() const { return payload_offset_; }
  size_t ring_bytes() const { return payload_bytes(); }
  // The rings come last, and get their pages when they are first used.
  size_t bytes_before_rings() const { return rings_; }
  size_t total_bytes() const { return rings_ + ranks_ * ranks_ * ring_bytes(); }

  GroupState& group() const { return *reinterpret_cast<GroupState*>(base_); }
  RankState& rank(int rank) const { return reinterpret_cast<RankState*>(base_ + sizeof(GroupState))[rank]; }
  std::byte* buffer(int rank, uint64_t step) const {
    return base_ + buffers_ + (2 * static_cast<size_t>(rank) + step % 2) * buffer_stride_;
  }
  StepHeader& header(int rank, uint64_t step) const {
    return *reinterpret_cast<StepHeader*>(buffer(rank, step));
  }
  PairCounts* pair_counts(int rank, uint64_t step) const {
    return reinterpret_cast<PairCounts*>(buffer(rank, step) + sizeof(StepHeader));
  }
  RingState& ring_state(int from, int to) const {
    return reinterpret_cast<RingState*>(base_ + ring_states_)[from * ranks_ + to];
  }
  std::byte* ring(int from, int to) const { return base_ + rings_ + (from * ranks_ + to) * ring_bytes(); }

 private:
  size_t ranks_;
  size_t slice_bytes_;
  size_t payload_offset_;
  size_t buffer_stride_;
  size_t ring_states_;
  size_t buffers_;
  size_t rings_;
  std::byte* base_ = nullptr;
};

}  // namespace anypu::collectives
