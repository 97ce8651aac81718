#include "collectives/types.h"

#include <array>

namespace anypu::collectives {
namespace {

struct TypeFacts {
  std::string_view name;
  size_t size;
};

constexpr auto kTypeFacts = std::to_array<TypeFacts>({
    {"bool", 1},        {"int8", 1},          {"int16", 2},       {"int32", 4},     {"int64", 8},
    {"uint8", 1},       {"uint16", 2},        {"uint32", 4},      {"uint64", 8},    {"float16", 2},
    {"bfloat16", 2},    {"float32", 4},       {"float64", 8},     {"complex32", 4}, {"complex64", 8},
    {"complex128", 16}, {"float8_e4m3fn", 1}, {"float8_e5m2", 1}, {"raw bytes", 1},
});
static_assert(kTypeFacts.size() == static_cast<size_t>(DataType::kBytes) + 1);

constexpr auto kReductionNames =
    std::to_array<std::string_view>({"none", "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"});
static_assert(kReductionNames.size() == static_cast<size_t>(Reduction::kXor) + 1);

constexpr auto kOperationNames =
    std::to_array<std::string_view>({"set-up", "barrier", "broadcast", "all_reduce", "reduce", "all_gather",
                                     "gather", "scatter", "reduce_scatter", "all_to_all"});
static_assert(kOperationNames.size() == static_cast<size_t>(Operation::kAllToAll) + 1);

}  // namespace

size_t size_of(DataType type) { return kTypeFacts[static_cast<size_t>(type)].size; }
std::string_view name_of(DataType type) { return kTypeFacts.at(static_cast<size_t>(type)).name; }
std::string_view name_of(Reduction reduction) { return kReductionNames.at(static_cast<size_t>(reduction)); }
std::string_view name_of(Operation operation) { return kOperationNames.at(static_cast<size_t>(operation)); }

}  // namespace anypu::collectives
