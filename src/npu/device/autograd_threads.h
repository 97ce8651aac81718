#pragma once

namespace anypu::npu {

// Autograd sizes its device threads once, at the process's first backward. If that came before the device was
// switched on, this starts the missing ones.
void ensure_autograd_threads();

// backward() returns while its device thread is still releasing Python objects, and a thread that asks for
// the GIL once the interpreter is finalizing aborts the process. This waits, a few seconds at most, until
// they are done.
void settle_autograd_threads();

}  // namespace anypu::npu
