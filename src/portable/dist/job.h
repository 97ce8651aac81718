#pragma once

#include <optional>
#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "anypu/dist.h"

namespace anypu::portable {

using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

// torch.distributed keeps its default group, and the members of each group, in Python.
struct GroupHooks {
  GroupPtr (*default_group)() = nullptr;
  // Empty for a group that it did not make.
  std::vector<int> (*global_ranks)(c10d::ProcessGroup&) = nullptr;
};
// Set once, before any other call.
void set_group_hooks(GroupHooks hooks);

// Null if there is none.
GroupPtr default_group();
std::vector<int> global_ranks(c10d::ProcessGroup& group);

// The local rank, unless it would be a guess.
std::optional<int> known_local_rank();

// The steps of init(), which Python takes around torch.distributed's own.
// Finds this rank's place on its host, asking the others if the launcher did not say, and sets its device.
void settle_on_host(c10d::Store& store, int rank, int world_size);
void forget_host();

// dist::backend for a type that may not be loaded.
std::string backend_for(const std::string& type, bool with_cpu);

}  // namespace anypu::portable
