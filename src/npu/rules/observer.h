#pragma once

#include "npu/kernels/operator_info.h"

namespace anypu::npu {

// Puts a kernel in front of the operators that the checks need to see. Without checks it adds none.
void observe_operators();

// Notes an operator that a card would run on the CPU.
void note_if_fallback(const OperatorInfo& info);

}  // namespace anypu::npu
