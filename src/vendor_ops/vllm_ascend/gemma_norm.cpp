#include "vendor_ops/vllm_ascend/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<PrivateCAscendNpuGemmaRmsNorm> kOwnGemmaRmsNorm({
    .contract = "gamma: float[+width], x: gamma[*rows, *width] -> like(x), float32[*rows, ones(width)]",
    .compute =
        [](const auto& a, Results out) {
          const Tensor x = as_float(a.x);
          out[1].copy_(((x * x).sum_to_size(out[1].sizes()) / a.gamma.numel() + a.epsilon).rsqrt());
          out[0].copy_(x * out[1] * (as_float(a.gamma) + 1));
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
