#pragma once

#include <torch/library.h>

namespace anypu::npu {

// A library for registering kernels under a dispatch key. It lasts as long as the process.
torch::Library& kernel_library(const char* operator_namespace = "aten",
                               c10::DispatchKey key = c10::DispatchKey::PrivateUse1);

// Sends every operator that has a CPU kernel and no npu kernel yet, present or future, to run_operator.
void claim_remaining_operators();

}  // namespace anypu::npu
