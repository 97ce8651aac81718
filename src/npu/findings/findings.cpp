#include "npu/findings/findings.h"

#include <c10/util/Exception.h>

#include "npu/errors.h"
#include "npu/findings/source_line.h"
#include "runtime/runtime.h"

namespace anypu::npu {

bool collecting_findings() {
  const runtime::Settings& settings = runtime::Runtime::settings();
  return settings.strict || !settings.report.empty();
}

void note_finding(runtime::Rule rule, std::string_view operation, std::string_view detail) {
  const runtime::Settings& settings = runtime::Runtime::settings();
  const bool may_raise = settings.strict && static_cast<size_t>(rule) < runtime::kStrictRules;
  if (!may_raise && settings.report.empty()) return;

  const SourceLine line = current_source_line();
  const runtime::Finding finding{rule, std::string(operation), line.text, std::string(detail)};
  if (runtime::Report* report = runtime::Runtime::get().report()) report->add(finding);
  // Printing a tensor, for one, casts to float64, and the user can do nothing about that.
  const bool pytorchs_own = rule == runtime::Rule::kFloat64Cast && line.through_pytorch;
  TORCH_CHECK(!may_raise || pytorchs_own || settings.allows(finding), "--strict: ", operation, ": ", detail,
              " At ", line.text, ". To accept it, add --allow ", runtime::rule_name(rule), ":", operation,
              ops_error(ErrorCode::kNotSupported));
}

void note_host_sync(const char* operation) {
  note_finding(runtime::Rule::kHostSync, operation, "");
  TORCH_CHECK(sync_debug_mode() < 2, "called a synchronizing NPU operation: ", operation,
              pta_error(ErrorCode::kNotSupported));
  if (sync_debug_mode() == 1) {
    TORCH_WARN("called a synchronizing NPU operation: ", operation);
  }
}

std::atomic<int>& sync_debug_mode() {
  static std::atomic<int> mode{0};
  return mode;
}

}  // namespace anypu::npu
