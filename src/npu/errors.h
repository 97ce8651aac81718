#pragma once

#include <string>

#include "runtime/error.h"

namespace anypu::npu {

using runtime::ErrorCode;

// The vendor's closing line for an error of the device, or of an operator.
inline std::string pta_error(ErrorCode code) { return runtime::error_line(runtime::ErrorModule::kPta, code); }
inline std::string ops_error(ErrorCode code) { return runtime::error_line(runtime::ErrorModule::kOps, code); }

}  // namespace anypu::npu
