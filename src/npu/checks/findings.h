#pragma once

#include <string_view>

#include "runtime/checks/finding.h"

namespace anypu::npu {

// Whether --report or --strict is on.
bool collecting_findings();

// Adds a finding at the calling line to the report. Under --strict it throws, unless the finding is allowed.
void note_finding(runtime::Rule rule, std::string_view operation, std::string_view detail);

}  // namespace anypu::npu
