#include "anypu/memory.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "portable/device/detection.h"
#include "portable/device/vendors.h"

namespace anypu {
namespace {

// Null where the back end's allocator keeps no statistics.
c10::DeviceAllocator* caching_allocator(c10::Device device) {
  return device.is_cpu() ? nullptr : dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
}

}  // namespace

Memory memory(OptionalDevice which) {
  const c10::Device chosen = portable::started_device(which);
  c10::DeviceAllocator* allocator = caching_allocator(chosen);
  if (!allocator) {
    const auto figures = portable::vendor_of(chosen.type()).memory;
    return figures ? figures() : Memory{};
  }
  Memory result{0, 0, 0, 0};
  if (allocator->initialized()) {
    const auto stats = allocator->getDeviceStats(chosen.index());
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const auto& allocated = stats.allocated_bytes[kAll];
    const auto& reserved = stats.reserved_bytes[kAll];
    result = {allocated.current, reserved.current, allocated.peak, reserved.peak};
  }
  try {
    std::tie(result.free, result.total) = allocator->getMemoryInfo(chosen.index());
  } catch (const c10::NotImplementedError&) {
    return result;
  }
  return result;
}

void reset_peak_memory(OptionalDevice which) {
  const c10::Device chosen = portable::started_device(which);
  if (c10::DeviceAllocator* allocator = caching_allocator(chosen)) {
    if (allocator->initialized()) allocator->resetPeakStats(chosen.index());
  } else if (const auto reset = portable::vendor_of(chosen.type()).reset_peak_memory) {
    reset();
  }
}

void empty_cache(OptionalDevice which) {
  const c10::Device chosen = which ? device(which) : device_type();
  if (c10::DeviceAllocator* allocator = caching_allocator(chosen)) {
    if (allocator->initialized()) allocator->emptyCache();
  } else if (const auto release = portable::vendor_of(chosen.type()).empty_cache) {
    release();
  }
}

}  // namespace anypu
