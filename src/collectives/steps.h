#pragma once

#include <map>

#include "collectives/copy.h"
#include "collectives/group.h"

namespace anypu::collectives {

// The protocol under every collective. In a step each rank fills its own buffer, publishes it, waits for
// all the others, and reads theirs.
//
// Note [Two buffers]: a rank alternates between two buffers. It refills one only after all ranks have
// published the step in between, which they do after their last read of it. Nothing else guards the data.
//
// The first step of a collective also carries its signature, which every rank checks against all the others.
class Steps {
 public:
  static constexpr int kEveryone = -1;

  explicit Steps(Group& group) : group_(group), layout_(group.layout()), timeout_(group.options().timeout) {}

  // Starts a collective whose signature holds its one size.
  void begin(const CollectiveSignature& signature);
  // Starts a collective with a size for each pair of ranks. `counts_of(peer)` gives this rank's PairCounts.
  template <class CountsOf>
  void begin(const CollectiveSignature& signature, const CountsOf& counts_of) {
    begin(signature);
    has_pair_counts_ = true;
    is_tiny_ = false;
    PairCounts* counts = layout_.pair_counts(group_.rank(), step_ + 1);
    for (int peer = 0; peer < group_.size(); ++peer) counts[peer] = counts_of(peer);
    expose(counts, group_.size() * sizeof(PairCounts), kEveryone);
  }

  // This rank's payload for the coming step.
  std::byte* outgoing() const { return payload(group_.rank(), step_ + 1); }
  // Declares that `reader` needs these outgoing bytes, which matters if it is on another host.
  void expose(const void* start, size_t bytes, int reader) {
    if (group_.mirror() != nullptr) add_to_updates(start, bytes, reader);
  }
  // Copies to the outgoing payload and exposes it.
  void put(size_t offset, std::span<const std::byte> data, int reader) {
    put_at(outgoing() + offset, data, reader);
  }

  // For a step in which every rank has something else for each peer.
  void put_slice(int reader, std::span<const std::byte> data) {
    put_at(slice(group_.rank(), reader, step_ + 1), data, reader);
  }

  void publish();
  // Waits until all ranks have published. Throws GroupError if they disagree, die or are late.
  void await();

  // A rank's payload in the step last awaited.
  const std::byte* incoming(int peer) const { return payload(peer, step_); }
  const std::byte* incoming_slice(int peer) const { return slice(peer, group_.rank(), step_); }
  // The largest count between two different ranks. Known after the first step.
  uint64_t largest_pair_count() const { return largest_pair_count_; }

  void set_timeout(Timeout timeout) { timeout_ = timeout; }

 private:
  std::byte* payload(int rank, uint64_t step) const {
    if (is_tiny_) return layout_.buffer(rank, step) + sizeof(StepHeader);
    // Two ranks trade payloads each time round, so that each writes the lines that it has just read.
    const int place = group_.size() == 2 ? rank ^ static_cast<int>(step / 2 % 2) : rank;
    return layout_.buffer(place, step) + layout_.payload_offset();
  }
  // Every pair trades its two slices in the same way.
  std::byte* slice(int from, int to, uint64_t step) const {
    if (step / 2 % 2 == 1) std::swap(from, to);
    return layout_.buffer(from, step) + layout_.payload_offset() + to * layout_.slice_bytes();
  }
  void put_at(std::byte* to, std::span<const std::byte> data, int reader) {
    if (data.empty()) return;
    copy_(to, data.data(), data.size());
    expose(to, data.size(), reader);
  }
  bool has_published(int peer) const { return layout_.header(peer, step_).step.load() == step_; }
  bool all_published();
  void check_peers(bool time_is_up);
  void check_agreement();
  void add_to_updates(const void* start, size_t bytes, int reader);
  void send_updates();

  Group& group_;
  const SegmentLayout& layout_;
  const CopyKernel copy_ = copy_kernel();
  Timeout timeout_;
  uint64_t step_ = 0;
  uint64_t sequence_ = 0;
  int next_awaited_ = 0;

  CollectiveSignature signature_;
  bool is_first_step_ = false;
  bool has_pair_counts_ = false;
  bool is_tiny_ = false;
  uint64_t largest_pair_count_ = 0;
  std::map<int, Mirror::Update> updates_by_host_;
};

}  // namespace anypu::collectives
