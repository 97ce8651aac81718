#include "npu/findings/findings.h"
#include "npu/handles.h"
#include "vendor_ops/framework/results.h"

namespace anypu::vendor_ops {

void check_chip_has(const Overload& overload) {
  const std::string_view elsewhere = overload.row.elsewhere, series = npu::chip().series;
  // A chip of no series stands for no card.
  if (elsewhere.empty() || series.empty()) return;
  if (c10::str(",", overload.row.chips, ",").find(c10::str(",", series, ",")) != std::string::npos) return;
  const std::string reason = c10::str("its kernel is for the series ", overload.row.chips, ", and ",
                                      npu::chip().name, " is of ", series);
  ANYPU_EXPECT_SUPPORTED(elsewhere == "report", reason);
  npu::note_finding(runtime::Rule::kDocumentedLimit, overload.name, reason);
}

}  // namespace anypu::vendor_ops
