#include "npu/kernels/executor.h"

namespace anypu::npu {

Executor* chosen_executor = nullptr;

}  // namespace anypu::npu
