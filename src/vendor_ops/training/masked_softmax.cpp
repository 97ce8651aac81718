#include "vendor_ops/training/schemas.h"

namespace anypu::vendor_ops {
namespace {

// The kernel's stand-in for a hidden score. It is finite, so a row that is hidden whole gets even weights.
constexpr double kHiddenScore = -10000;

const Define<NpuScaledMaskedSoftmax> kScaledMaskedSoftmax({
    .contract = R"(x: float[+scores], mask: bool[broadcast(scores)],
                   unsupported('the manual rules it out': fixed_triu_mask) -> like(x))",
    .reference = [](const auto& a) -> Tensors {
      return {(as_float(a.x) * a.scale).masked_fill_(a.mask, kHiddenScore).softmax(-1)};
    },
    .gradient = "npu_scaled_masked_softmax_backward(y_grad=grad[0], y=result[0]) -> x",
});

const Define<NpuScaledMaskedSoftmaxBackward> kScaledMaskedSoftmaxBackward({
    .contract = R"(y: float[+scores], y_grad: like(y), mask: bool[broadcast(scores)] -> like(y))",
    .check =
        [](const auto& a, Sizes&) {
          ANYPU_EXPECT_SUPPORTED(!a.fixed_triu_mask,
                                 "fixed_triu_mask is not supported: the manual rules it out");
        },
    .reference = [](const auto& a) -> Tensors {
      const Tensor y = as_float(a.y), product = y * as_float(a.y_grad);
      return {((product - y * product.sum(-1, /*keepdim=*/true)) * a.scale).masked_fill_(a.mask, 0)};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
