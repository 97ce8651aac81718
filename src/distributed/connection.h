#pragma once

#include <memory>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "collectives/communicator.h"

namespace anypu::distributed {

struct GroupSpec {
  c10::intrusive_ptr<c10d::Store> store;
  int rank = 0;
  int size = 1;
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // Empty for the default group.
  std::vector<int64_t> global_ranks;
};

// Joins the other ranks through the store, and through Gloo if some are on other hosts. Blocks.
std::shared_ptr<collectives::Communicator> connect(const GroupSpec& spec);

}  // namespace anypu::distributed
