#pragma once

#include <atomic>
#include <string_view>

#include "runtime/settings/finding.h"

namespace anypu::npu {

// Whether --report or --strict is on.
bool collecting_findings();

// Adds a finding at the calling line to the report. Under --strict it throws, unless the finding is allowed.
void note_finding(runtime::Rule rule, std::string_view operation, std::string_view detail);

// Notes that the host is about to wait for the device, and warns or throws as the debug mode says.
void note_host_sync(const char* operation);
// 0 lets synchronizations pass, 1 warns and 2 throws.
std::atomic<int>& sync_debug_mode();

}  // namespace anypu::npu
