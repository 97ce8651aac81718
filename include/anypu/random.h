#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

#include "anypu/device.h"

// All functions here are thread-safe, and may start the device.
namespace anypu {

// Seeds the default generators of the CPU and of every device.
void manual_seed(uint64_t seed);

// A copy of the state of one device's default generator, as a byte tensor on the CPU.
at::Tensor rng_state(OptionalDevice which = {});
void set_rng_state(const at::Tensor& state, OptionalDevice which = {});

}  // namespace anypu
