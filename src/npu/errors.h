#pragma once

#include <string>

#include "base/error.h"

namespace anypu::npu {

// The vendor's closing line for an error of the device, or of an operator.
inline std::string pta_error(ErrorCode code) { return error_line(ErrorModule::kPta, code); }
inline std::string ops_error(ErrorCode code) { return error_line(ErrorModule::kOps, code); }

}  // namespace anypu::npu
