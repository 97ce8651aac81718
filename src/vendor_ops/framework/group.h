#pragma once

#include <memory>

#include "collectives/communicator.h"

namespace anypu::vendor_ops {

// The ranks of the communicator that a call names. While its work runs, no other call uses them.
struct Group {
  std::shared_ptr<collectives::Communicator> engine;
  collectives::Timeout timeout;
};

}  // namespace anypu::vendor_ops
