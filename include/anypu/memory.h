#pragma once

#include <cstdint>
#include <optional>

#include "anypu/device.h"

// All functions here are thread-safe, and may start the device.
namespace anypu {

// Bytes. What a device cannot tell is empty. On the CPU, allocated and reserved are both the process's
// resident memory, and free and total respect a container's limit.
struct Memory {
  std::optional<int64_t> allocated;
  std::optional<int64_t> reserved;
  std::optional<int64_t> peak_allocated;
  std::optional<int64_t> peak_reserved;
  std::optional<int64_t> free;
  std::optional<int64_t> total;
};

Memory memory(OptionalDevice which = {});

// Sets the peaks to the present values.
void reset_peak_memory(OptionalDevice which = {});

// Gives unused cached memory back, on all devices of that type. May block on their streams.
void empty_cache(OptionalDevice which = {});

}  // namespace anypu
