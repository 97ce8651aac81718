#include "chip/chip.h"

#include <array>

#include "base/text.h"

namespace anypu::runtime {
namespace {

constexpr std::string_view kReducedTypes = "int8 int16 int32 int64 float16 bfloat16 float32";

constexpr CollectiveRules hccl_reducing(std::string_view types) {
  return {.moved_types =
              "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
              "float8_e4m3fn float8_e5m2",
          .reduced_types = types,
          .widened_types = "bool uint8",
          .reductions = "SUM PRODUCT MIN MAX AVG PREMUL_SUM",
          .strided = false,
          .any_source = false,
          .tags = false};
}

constexpr CollectiveRules kLccl{
    .operations = "all_reduce broadcast all_gather reduce_scatter barrier",
    .moved_types = "bool int8 int16 int32 int64 uint8 float16 bfloat16 float32 float64",
    .reduced_types = kReducedTypes,
    .reductions = "SUM PRODUCT MIN MAX",
    .strided = false,
    .uneven = false};

constexpr std::array kChips{
    Chip{.name = "Ascend910B3",
         .memory = 64ULL << 30,
         .l2_cache = 192ULL << 20,
         .cube_cores = 20,
         .vector_cores = 40,
         .soc_version = 223,
         .allocation_padding = 32,
         .hccl = hccl_reducing(kReducedTypes),
         .lccl = kLccl},
    Chip{.name = "Ascend950",
         .always_casts_formats = true,
         .memory = 128ULL << 30,
         .l2_cache = 128ULL << 20,
         .cube_cores = 32,
         .vector_cores = 64,
         .soc_version = 260,
         .allocation_padding = 32,
         .hccl = hccl_reducing("int8 int16 int32 int64 uint64 float16 bfloat16 float32 float64"),
         .lccl = kLccl},
    Chip{.name = "generic",
         .casts_to_float64 = true,
         .has_channels_last = true,
         .has_exotic_dtypes = true,
         .has_kernel_list = false,
         .memory = 64ULL << 30,
         .l2_cache = 0,
         .cube_cores = 1,
         .vector_cores = 1,
         .soc_version = -1,
         .allocation_padding = 0},
};

}  // namespace

std::span<const Chip> chips() { return kChips; }

const Chip* find_chip(std::string_view name) {
  std::string wanted = lower(trim(name));
  std::erase_if(wanted, [](char c) { return c == ' ' || c == '-' || c == '_'; });
  for (const Chip& chip : kChips) {
    const std::string known = lower(chip.name);
    if (known == wanted || known == "ascend" + wanted) return &chip;
  }
  return nullptr;
}

}  // namespace anypu::runtime
