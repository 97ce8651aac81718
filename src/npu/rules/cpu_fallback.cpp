#include "npu/rules/cpu_fallback.h"

#include <mutex>
#include <unordered_set>

#include <c10/util/Exception.h>

#include "base/text.h"
#include "npu/handles.h"

namespace anypu::npu {

CardFinding fallback_of(const std::string& name) {
  static const bool is_forbidden =
      parse_number<int>(variable("TORCH_NPU_FALLBACK_CPU_DISABLE").value_or("")).value_or(0) != 0;
  CardFinding finding{.rule = runtime::Rule::kCpuFallback,
                      .operation = name,
                      .card_does = "The vendor lists no kernel, so a card would run it on the CPU.",
                      .chips = "all",
                      .evidence = "op-plugin op_plugin_functions.yaml",
                      .instead = "Write it with operators that have a kernel, or keep it out of the step.",
                      .always_raises = is_forbidden};
  if (is_forbidden) finding.error.words = "CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE=1.";
  return finding;
}

void warn_of_fallback_once(const std::string& name, const char* words) {
  static std::mutex mutex;
  static auto& warned = *new std::unordered_set<std::string>();
  if (const std::lock_guard lock(mutex); !warned.insert(name).second) return;
  TORCH_WARN("CAUTION: The operator '", name, "' is not currently supported on the NPU backend and ", words,
             ".");
}

}  // namespace anypu::npu
