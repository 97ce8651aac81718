#pragma once

#include <optional>
#include <string_view>

#include "anypu/device.h"

// NVIDIA's driver, loaded at run time, for what c10 cannot answer without starting it or at all.
namespace anypu::portable {

bool is_cuda_driver_started();

// Empty where only the started driver can tell.
std::optional<int> count_cuda_devices_quietly();

// How many of `installed` devices a value of CUDA_VISIBLE_DEVICES leaves. Empty if it names them by id.
std::optional<int> count_visible_devices(std::string_view list, int installed);

DeviceProperties cuda_properties(c10::Device device);

}  // namespace anypu::portable
