#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "collectives/options.h"

namespace anypu::distributed {

// The engine's network, over the point-to-point messages of a Gloo group that all ranks join.
std::unique_ptr<collectives::Network> connect_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                   int size, std::chrono::milliseconds timeout);

}  // namespace anypu::distributed
