#pragma once

namespace anypu::npu {

class Work;

// A replay opens one KernelScope for all its launches. This is the one that it is running on this thread,
// which need not open its own.
inline constinit thread_local const Work* work_in_shared_scope = nullptr;

}  // namespace anypu::npu
