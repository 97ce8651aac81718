#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace anypu::chip {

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

// What a program can observe of a card: the rows of data/chips/NAME/chip.tsv. Differences between chips are
// data there, never branches on a name.
struct Chip {
  std::string_view name;
  // Other names for it, between spaces.
  std::string_view aliases;
  // As the vendor's lists of operators name it, such as A2.
  std::string_view series;
  bool casts_to_float64 = true;
  bool has_channels_last = true;
  // Whether an operator that kernels.tsv leaves out falls back to the CPU, and the vendor's package has its
  // limits.
  bool has_kernel_list = false;
  // It casts to private storage formats without being allowed to.
  bool always_casts_formats = false;
  // scaled_dot_product_attention with dropout does not keep its scores.
  bool fuses_attention_dropout = false;
  uint64_t memory = 0;
  uint64_t l2_cache = 0;
  int cube_cores = 0;
  int vector_cores = 0;
  int soc_version = 0;
  // Added to every request before it is rounded.
  uint64_t allocation_padding = 0;
  CollectiveRules hccl;
  CollectiveRules lccl;
};

class Folders;

// The folders that are not families, the default first. Throws DataError.
std::vector<Chip> read_chips(const Folders& folders);

// Those of installed_folders(). Thread-safe.
std::span<const Chip> chips();

// Ignores case, spaces, dashes and a missing "Ascend". Null if there is no such chip.
const Chip* find_chip(std::string_view name, std::span<const Chip> among = chips());

}  // namespace anypu::chip
