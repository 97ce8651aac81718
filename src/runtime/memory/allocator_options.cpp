#include "runtime/memory/allocator_options.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "base/text.h"

namespace anypu::runtime {
namespace {

struct AllocatorKey {
  std::string_view name;
  std::string_view choices;
  bool (*read)(std::string_view value, AllocatorOptions& options);
};

template <int Lowest, int Highest>
bool is_between(std::string_view value, AllocatorOptions& /*options*/) {
  const auto number = parse_number<int>(value);
  return number >= Lowest && number <= Highest;
}

bool is_switch(std::string_view value, AllocatorOptions& /*options*/) {
  return parse_switch(value).has_value();
}

constexpr std::array kAllocatorKeys = std::to_array<AllocatorKey>({
    {"max_split_size_mb", "a whole number above 20",
     [](std::string_view value, AllocatorOptions& options) {
       options.max_split_size = size_t{parse_number<uint32_t>(value).value_or(0)} << 20;
       return options.max_split_size > 20U << 20;
     }},
    {"roundup_power2_divisions", "0 or a power of two",
     [](std::string_view value, AllocatorOptions& options) {
       const auto divisions = parse_number<uint16_t>(value);
       options.power2_divisions = divisions.value_or(0);
       return divisions && std::popcount(*divisions) <= 1;
     }},
    {"garbage_collection_threshold", "between 0 and 1",
     [](std::string_view value, AllocatorOptions& /*options*/) {
       const auto share = parse_number<double>(value);
       return share > 0 && share < 1;
     }},
    {"base_addr_aligned_kb", "from 0 to 16", is_between<0, 16>},
    {"segment_size_mb", "from 20 to 512", is_between<20, 512>},
    {"page_size", "1g",
     [](std::string_view value, AllocatorOptions& /*options*/) { return lower(value) == "1g"; }},
    {"expandable_segments", "True or False", is_switch},
    {"multi_stream_lazy_reclaim", "True or False", is_switch},
    {"pin_memory_expandable_segments", "True or False", is_switch},
    {"pinned_mem_register", "True or False", is_switch},
});

[[noreturn]] void refuse_allocator_option(const std::string& why) {
  throw OptionError("PYTORCH_NPU_ALLOC_CONF: " + why);
}

}  // namespace

AllocatorOptions parse_allocator_options(std::string_view text) {
  AllocatorOptions options;
  bool expandable = false;
  bool limits_cache = false;
  for (const std::string_view item : split(text, ',')) {
    if (trim(item).empty()) continue;
    const size_t colon = std::min(item.find(':'), item.size());
    const std::string name = lower(trim(item.substr(0, colon)));
    const std::string_view value = trim(item.substr(std::min(colon + 1, item.size())));
    const auto* key = std::ranges::find(kAllocatorKeys, name, &AllocatorKey::name);
    if (key == kAllocatorKeys.end()) {
      std::string names;
      for (const AllocatorKey& known : kAllocatorKeys)
        names.append(names.empty() ? "" : ", ").append(known.name);
      refuse_allocator_option(quote(name) + " is not one of " + names);
    }
    if (!key->read(value, options))
      refuse_allocator_option(name + " must be " + std::string(key->choices) + ", not " + quote(value));
    if (name == "expandable_segments") expandable = parse_switch(value) == true;
    limits_cache |= name == "max_split_size_mb" || name == "garbage_collection_threshold";
  }
  if (expandable && limits_cache) {
    refuse_allocator_option(
        "expandable_segments cannot go with max_split_size_mb or garbage_collection_threshold");
  }
  return options;
}

}  // namespace anypu::runtime
