#pragma once

namespace anypu::npu {

// Sends every operator that has a CPU or GPU kernel and no npu kernel yet, present or future, to
// run_operator.
void claim_remaining_operators();

}  // namespace anypu::npu
