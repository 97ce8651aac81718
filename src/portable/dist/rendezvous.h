#pragma once

#include <chrono>
#include <string_view>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "portable/dist/launcher.h"

namespace anypu::portable {

bool is_loopback(std::string_view host);

// A store that all ranks of the job share, empty on each call. Blocks until it can be reached.
c10::intrusive_ptr<c10d::Store> open_store(const Placement& placement, std::chrono::milliseconds timeout);

}  // namespace anypu::portable
