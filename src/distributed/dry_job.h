#pragma once

#include "distributed/job.h"
#include "npu/dry/footprint.h"

// A c10d call on the npu device in a dry run, which moves only the values that there are. See Note [Dry
// runs].
namespace anypu::distributed {

class DryJob {
 public:
  explicit DryJob(const Job& job);

  // In the place of Routine::run. The ranks first tell each other what they hold.
  void run(collectives::Communicator& engine) const;

  // For a transfer. The first loads what is sent, and the second stores what was received.
  void start(collectives::Transfer& transfer) const;
  void end(const collectives::Transfer& transfer) const;

 private:
  void run_alone(collectives::Communicator& engine, const collectives::PlayedPeers& peers) const;

  const char* name_;
  c10d::OpType type_;
  int peer_;
  // 0 where ranks may differ.
  int64_t bytes_;
  Routine routine_;
  npu::Footprint footprint_;
};

// What a transfer moves in the place of the tensor's `block`. Both ends judge alike, by the size. `scratch`
// stands in for a small view of memory that holds no values.
collectives::Block dry_message(const Job& job, collectives::Block block, std::vector<std::byte>& scratch);

}  // namespace anypu::distributed
