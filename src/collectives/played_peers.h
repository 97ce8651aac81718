#pragma once

#include <set>

#include "collectives/options.h"

namespace anypu::collectives {

// The collectives of one rank whose peers do not run. Each peer is taken to give what this rank gives, so a
// message that only a peer could know leaves its buffer as it is. The arguments are Communicator's.
class PlayedPeers {
 public:
  using Blocks = std::span<const Block>;

  // The `running` ranks are played too, and their broadcasts arrive through the store.
  PlayedPeers(int rank, int size, std::set<int> running, std::shared_ptr<Store> store)
      : rank_(rank), size_(size), running_(std::move(running)), store_(std::move(store)) {}

  int rank() const { return rank_; }
  bool is_running(int rank) const { return running_.contains(rank); }
  void set_timeout(Timeout timeout) { timeout_ = timeout; }

  void broadcast(Block data, DataType type, int root);
  void all_reduce(Block input, void* output, DataType type, Reduction reduction) const;
  void reduce_scatter(Blocks inputs, Block output, DataType type, Reduction reduction) const;
  // Also for a gather, whose list is empty but on the root.
  static void all_gather(Block input, Blocks outputs, DataType type);
  void all_to_all(Blocks inputs, Blocks outputs, DataType type) const;
  void scatter(Blocks inputs, Block output, DataType type) const;

 private:
  const int rank_;
  const int size_;
  const std::set<int> running_;
  const std::shared_ptr<Store> store_;
  Timeout timeout_{};
  uint64_t broadcasts_ = 0;
};

}  // namespace anypu::collectives
