#pragma once

#include <optional>

#include <c10/core/MemoryFormat.h>
#include <c10/core/ScalarType.h>

namespace anypu::npu {

// When the device is switched on.
void register_enforced_rules();

// Throws, as the chip would, if it cannot hold a new tensor of this kind.
void check_chip_can_create(c10::ScalarType dtype, std::optional<c10::MemoryFormat> format);

}  // namespace anypu::npu
