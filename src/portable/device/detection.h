#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "anypu/device.h"

namespace anypu::portable {

// A parsed device that PyTorch may have no type for: "npu" exists only once a back end has that name.
struct DeviceText {
  std::string name;
  std::optional<c10::DeviceType> type;
  c10::DeviceIndex index = -1;
};
// `source` says in errors where the text came from.
DeviceText parse_device_text(std::string_view text, std::string_view source = "parse_device");

// Throws unless there is such a device.
void check_index(c10::DeviceType type, int index);

// Like anypu::device, and starts it.
c10::Device started_device(OptionalDevice which);

}  // namespace anypu::portable
