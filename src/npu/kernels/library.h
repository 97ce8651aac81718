#pragma once

#include <torch/library.h>

namespace anypu::npu {

// A library for registering kernels under a dispatch key. It lasts as long as the process.
torch::Library& kernel_library(const char* operator_namespace = "aten",
                               c10::DispatchKey key = c10::DispatchKey::PrivateUse1);

// Registers a kernel for an `aten` operator, unless the executor has one of its own.
void fill_in(const char* name, torch::CppFunction kernel);

}  // namespace anypu::npu
