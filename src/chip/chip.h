#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace anypu::runtime {

// What a collective back end accepts. Lists hold names between spaces, and an empty one allows everything.
struct CollectiveRules {
  std::string_view operations;
  std::string_view moved_types;
  std::string_view reduced_types;
  // Also reduced, except by reduce-scatter. Here an empty list adds nothing.
  std::string_view widened_types;
  std::string_view reductions;
  bool strided = true;
  bool uneven = true;
  bool any_source = true;
  bool tags = true;
};

// What a program can observe of a card. Differences between chips are data here, never branches on a name.
struct Chip {
  std::string_view name;
  // A card has none of these three.
  bool casts_to_float64 = false;
  bool has_channels_last = false;
  bool has_exotic_dtypes = false;
  // Whether the vendor's list of kernels and its documented limits apply.
  bool has_kernel_list = true;
  // It casts to private storage formats without being allowed to.
  bool always_casts_formats = false;
  uint64_t memory;
  uint64_t l2_cache;
  int cube_cores;
  int vector_cores;
  int soc_version;
  // Added to every request before it is rounded.
  uint64_t allocation_padding;
  CollectiveRules hccl;
  CollectiveRules lccl;
};

// The default comes first.
std::span<const Chip> chips();

// Ignores case, spaces, dashes and a missing "Ascend". Null if there is no such chip.
const Chip* find_chip(std::string_view name);

}  // namespace anypu::runtime
