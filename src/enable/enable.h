#pragma once

#include "runtime/settings/settings.h"

namespace anypu::npu {

// What enable() does, for options that are still text.
void enable_with(const runtime::OptionValues& given);

// A static OnEnable runs its function when the device is switched on, so that loading the library alone
// registers nothing with PyTorch.
struct OnEnable {
  explicit OnEnable(void (*function)());
};

}  // namespace anypu::npu
