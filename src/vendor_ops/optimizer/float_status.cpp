// Loss scalers prepare a card's overflow flag with these. Arithmetic here has no such flag, so there is
// nothing to clear, and the operator that would read it is absent.

#include "vendor_ops/optimizer/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<NpuAllocFloatStatus> kAllocateFloatStatus({
    .contract = "input: any -> float32[8]",
    .compute = [](const auto&, Results out) { out[0].zero_(); },
});

const Define<NpuClearFloatStatus> kClearFloatStatus({
    .contract = "input: any, mode = 0|1 -> input[8]",
    .compute = [](const auto&, Results out) { out[0].zero_(); },
});

}  // namespace
}  // namespace anypu::vendor_ops
