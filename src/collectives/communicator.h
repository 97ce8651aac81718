#pragma once

#include <span>
#include <vector>

#include "collectives/group.h"
#include "collectives/mailbox.h"
#include "collectives/played_peers.h"
#include "collectives/reduce.h"
#include "collectives/steps.h"

namespace anypu::collectives {

// One rank's end of a group. Collectives block, and run one at a time; group() and mailbox() are thread-safe.
// A list of blocks has one for each rank. Reductions combine in rank order, so their bits depend on nothing
// but the inputs. Bad arguments throw std::invalid_argument, and faults of the group throw GroupError.
class Communicator {
 public:
  using Blocks = std::span<const Block>;

  // Blocks until all ranks have joined.
  Communicator(Store& store, GroupOptions options);
  // Makes a group of one stand for a larger one.
  void play(PlayedPeers peers) { played_.emplace(std::move(peers)); }
  const PlayedPeers* played_peers() const { return played_ ? &*played_ : nullptr; }

  Group& group() { return group_; }
  Mailbox& mailbox() { return mailbox_; }
  // For the collectives that follow.
  void set_timeout(Timeout timeout) {
    steps_.set_timeout(timeout);
    if (played_) played_->set_timeout(timeout);
  }

  void barrier();
  void broadcast(Block data, DataType type, int root);
  // `output` may be the input.
  void all_reduce(Block input, void* output, DataType type, Reduction reduction);
  void reduce(Block input, void* output, DataType type, Reduction reduction, int root);
  // The input may be this rank's output.
  void all_gather(Block input, Blocks outputs, DataType type);
  // The output may be this rank's input.
  void reduce_scatter(Blocks inputs, Block output, DataType type, Reduction reduction);
  void all_to_all(Blocks inputs, Blocks outputs, DataType type);
  // The list is read on the root only.
  void gather(Block input, Blocks outputs, DataType type, int root);
  void scatter(Blocks inputs, Block output, DataType type, int root);

 private:
  void reduce_to(int reader, const CollectiveSignature& signature, Block input, void* output);
  void exchange(const CollectiveSignature& signature, Blocks inputs, Blocks outputs);
  // Which slice of the payload of `from` is meant for `to`. A rank's own is the first.
  size_t slot(int from, int to) const { return to >= from ? to - from : to - from + size_; }
  void put_slices(Blocks inputs, DataType type, size_t offset);
  // Reduces this rank's own data with what `incoming(peer)` points at.
  template <class Incoming>
  void reduce_incoming(ReduceKernel kernel, const Incoming& incoming, std::span<const std::byte> own,
                       std::byte* output) {
    for (int peer = 0; peer < size_; ++peer) sources_[peer] = peer == rank_ ? own.data() : incoming(peer);
    kernel(output, sources_, own.size());
  }
  void check_root(int root) const;
  void check_list(Blocks blocks) const;

  Group group_;
  Steps steps_;
  Mailbox mailbox_;
  const int rank_;
  const int size_;
  std::vector<const std::byte*> sources_;
  std::optional<PlayedPeers> played_;
};

}  // namespace anypu::collectives
