#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace anypu::runtime {

// What a program can observe of a card. Differences between chips are data here, never branches on a name.
struct Chip {
  std::string_view name;
  // A card has none of these three.
  bool casts_to_float64 = false;
  bool has_channels_last = false;
  bool has_exotic_dtypes = false;
  // Whether the vendor's list of kernels and its documented limits apply.
  bool has_kernel_list = true;
  uint64_t memory;
  uint64_t l2_cache;
  int cube_cores;
  int vector_cores;
  int soc_version;
  // Added to every request before it is rounded.
  uint64_t allocation_padding;
};

// The default comes first.
std::span<const Chip> chips();

// Ignores case, spaces, dashes and a missing "Ascend". Null if there is no such chip.
const Chip* find_chip(std::string_view name);

}  // namespace anypu::runtime
