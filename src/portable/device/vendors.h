#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "anypu/memory.h"
#include "anypu/precision.h"

namespace anypu::portable {

// What c10 has no generic call for. Every field but the type may be left out.
struct Vendor {
  std::string_view type;
  std::string_view backend;
  // The variable that hides devices.
  const char* visibility = nullptr;
  bool reduces_float64 = false;

  // For drivers that c10's own queries would start.
  std::optional<int> (*quiet_count)() = nullptr;
  bool (*is_started)() = nullptr;

  DeviceProperties (*properties)(c10::Device) = nullptr;
  Precision (*precision)() = nullptr;
  void (*set_precision)(const Precision&) = nullptr;

  // For devices without a c10::DeviceAllocator.
  Memory (*memory)() = nullptr;
  void (*reset_peak_memory)() = nullptr;
  void (*empty_cache)() = nullptr;
};

std::span<const Vendor> vendors();
// A type that is not in the table gets an empty row.
const Vendor& vendor_of(std::string_view type);
const Vendor& vendor_of(c10::DeviceType type);

}  // namespace anypu::portable
