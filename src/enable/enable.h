#pragma once

#include "runtime/settings/settings.h"

namespace anypu::npu {

// What enable() does, for options that are still text.
void enable_with(const runtime::OptionValues& given);

}  // namespace anypu::npu
