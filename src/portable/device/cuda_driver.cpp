#include "portable/device/cuda_driver.h"

#include <array>
#include <dlfcn.h>
#include <set>
#include <sstream>

#include "portable/text.h"

namespace anypu::portable {
namespace {

constexpr int kCudaNotInitialized = 3;
constexpr int kCudaMultiprocessorCount = 16;

void* cuda_library() {
  static void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  return library;
}

// Both libraries return 0 for success.
template <typename... Arguments>
int call_driver(void* library, const char* name, Arguments... arguments) {
  void* function = library ? dlsym(library, name) : nullptr;
  return function ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
}

}  // namespace

bool is_cuda_driver_started() {
  static const auto current_context =
      reinterpret_cast<int (*)(void**)>(cuda_library() ? dlsym(cuda_library(), "cuCtxGetCurrent") : nullptr);
  void* context = nullptr;
  return current_context == nullptr || current_context(&context) != kCudaNotInitialized;
}

std::optional<int> count_visible_devices(std::string_view list, int installed) {
  std::set<int64_t> visible;
  std::istringstream items{std::string(list)};
  for (std::string item; std::getline(items, item, ',');) {
    if (trim(item).starts_with("GPU-") || trim(item).starts_with("MIG-")) return std::nullopt;
    // The driver stops at the first entry that it cannot use, and refuses a list with repeats.
    const auto index = to_integer(item);
    if (!index || *index < 0 || *index >= installed) break;
    if (!visible.insert(*index).second) return 0;
  }
  return visible.size();
}

std::optional<int> count_cuda_devices_quietly() {
  static void* const management = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  unsigned installed = 0;
  if (is_cuda_driver_started() || call_driver(management, "nvmlInit_v2") != 0 ||
      call_driver(management, "nvmlDeviceGetCount_v2", &installed) != 0) {
    return std::nullopt;
  }
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  return list ? count_visible_devices(list, installed) : std::optional<int>(installed);
}

DeviceProperties cuda_properties(c10::Device device) {
  void* library = cuda_library();
  int handle = 0;
  if (call_driver(library, "cuInit", 0U) != 0 ||
      call_driver(library, "cuDeviceGet", &handle, static_cast<int>(device.index())) != 0) {
    return {};
  }
  DeviceProperties properties;
  std::array<char, 256> name{};
  if (call_driver(library, "cuDeviceGetName", name.data(), static_cast<int>(name.size()), handle) == 0) {
    properties.name = name.data();
  }
  if (size_t bytes = 0; call_driver(library, "cuDeviceTotalMem_v2", &bytes, handle) == 0) {
    properties.total_memory = bytes;
  }
  if (int units = 0;
      call_driver(library, "cuDeviceGetAttribute", &units, kCudaMultiprocessorCount, handle) == 0) {
    properties.compute_units = units;
  }
  return properties;
}

}  // namespace anypu::portable
