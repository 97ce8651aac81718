#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace anypu::runtime {

// What PYTORCH_NPU_ALLOC_CONF changes here. Its other keys tune a card's driver, and are only checked.
struct AllocatorOptions {
  // Blocks of this size or more are never split, and serve only requests of about their size.
  size_t max_split_size = SIZE_MAX;
  // Sizes are rounded to this many steps between two powers of two. 0 or 1 leaves them alone.
  size_t power2_divisions = 0;

  bool operator==(const AllocatorOptions&) const = default;
};

// Reads "key:value,key:value". Throws OptionError.
AllocatorOptions parse_allocator_options(std::string_view text);

}  // namespace anypu::runtime
