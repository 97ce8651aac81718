#pragma once

#include <c10/util/Exception.h>

namespace anypu::npu {

// A stream's thread cannot reach Python's warnings. This handler keeps what kernels warn there.
c10::WarningHandler* deferring_warning_handler();

// Issues the kept warnings on the calling thread.
void issue_kernel_warnings();

}  // namespace anypu::npu
