#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <c10/core/Device.h>

// What c10 cannot say about GPUs without starting the driver, or at all. Thread-safe.
namespace anypu::cuda_driver {

bool is_started();

// Empty where only the started driver can tell.
std::optional<int> count_devices_quietly();

// How many of `installed` devices a value of CUDA_VISIBLE_DEVICES leaves. Empty if it names them by id.
std::optional<int> count_visible_devices(std::string_view list, int installed);

// Leaves empty what the driver does not answer.
struct Properties {
  std::optional<std::string> name;
  std::optional<int64_t> total_memory;
  std::optional<int64_t> compute_units;
};
Properties properties_of(c10::Device device);

struct GpuTraits {
  static GpuTraits of(c10::Device device);

  int major;
  int minor;
  int processors;
  int registers_per_processor;
  int threads_per_processor;
};

}  // namespace anypu::cuda_driver
