#include "cuda_driver/devices.h"

#include <array>
#include <cstdlib>
#include <set>

#include "base/text.h"
#include "cuda_driver/functions.h"

namespace anypu::cuda_driver {

bool is_started() {
  Context context = nullptr;
  return cuCtxGetCurrent.status_of(&context) != kNotInitialized;
}

std::optional<int> count_visible_devices(std::string_view list, int installed) {
  std::set<int64_t> visible;
  for (const std::string_view item : split(list, ',')) {
    if (trim(item).starts_with("GPU-") || trim(item).starts_with("MIG-")) return std::nullopt;
    // The driver stops at the first entry that it cannot use, and refuses a list with repeats.
    const auto index = parse_number<int64_t>(item);
    if (!index || *index < 0 || *index >= installed) break;
    if (!visible.insert(*index).second) return 0;
  }
  return visible.size();
}

std::optional<int> count_devices_quietly() {
  unsigned installed = 0;
  if (is_started() || nvmlInit_v2.status_of() != 0 || nvmlDeviceGetCount_v2.status_of(&installed) != 0)
    return std::nullopt;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  return list ? count_visible_devices(list, installed) : std::optional<int>(installed);
}

Properties properties_of(c10::Device device) {
  DeviceHandle handle = 0;
  if (cuInit.status_of(0) != 0 || cuDeviceGet.status_of(&handle, device.index()) != 0) return {};
  Properties properties;
  std::array<char, 256> name{};
  if (cuDeviceGetName.status_of(name.data(), name.size(), handle) == 0) properties.name = name.data();
  if (size_t bytes = 0; cuDeviceTotalMem_v2.status_of(&bytes, handle) == 0) properties.total_memory = bytes;
  if (int units = 0; cuDeviceGetAttribute.status_of(&units, DeviceAttribute::kProcessors, handle) == 0)
    properties.compute_units = units;
  return properties;
}

GpuTraits GpuTraits::of(c10::Device device) {
  DeviceHandle handle = 0;
  cuDeviceGet(&handle, device.index());
  const auto attribute = [handle](DeviceAttribute which) {
    int value = 0;
    cuDeviceGetAttribute(&value, which, handle);
    return value;
  };
  using enum DeviceAttribute;
  return {attribute(kMajorVersion), attribute(kMinorVersion), attribute(kProcessors),
          attribute(kRegistersPerProcessor), attribute(kThreadsPerProcessor)};
}

}  // namespace anypu::cuda_driver
