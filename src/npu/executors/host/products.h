#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace anypu::npu {

// PyTorch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD's processors. There its
// oneDNN is faster for large ones. The choice depends on the processor and the shapes, never on timing, so
// results repeat.
//
// For `mm`, `addmm` and their `out=` forms. Replaces the arguments with the result, or returns false and
// leaves all that is small, unusual or wrong to PyTorch's own kernel.
bool multiply_with_onednn(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace anypu::npu
