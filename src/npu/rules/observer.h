#pragma once

namespace anypu::npu {

// Puts a kernel in front of the operators that the sanitizer needs to see, and of those whose rules no plan
// checks. Call it after all other kernels are registered. See Note [Where rules are checked].
void observe_operators();

}  // namespace anypu::npu
