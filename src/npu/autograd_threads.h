#pragma once

namespace anypu::npu {

// Autograd sizes its device threads once, at the process's first backward. If that came before the device was
// switched on, this starts the missing ones.
void ensure_autograd_threads();

}  // namespace anypu::npu
