#pragma once

#include <ATen/core/function_schema.h>

#include "npu/launch/launch.h"

namespace anypu::npu {

// Adds the observer that decides which work runs. It must be the first. See Note [Dry runs].
void observe_dry_launches();

// For Launch::guess.
Guess guess_for(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

}  // namespace anypu::npu
