// The two halves of a synchronized batch norm's statistics, and the gradient of a renormalization.

#include "vendor_ops/framework/derived_gradients.h"
#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<BatchNormReduce> kChannelSums({
    .contract = "input: float[batch, channels, *positions], split(batch, positions) -> float32[channels], "
                "float32[channels]",
    .reference = [](const auto& a) -> Tensors {
      const Tensor x = as_float(a.input).transpose(0, 1).flatten(1);
      return {x.sum(1), x.square().sum(1)};
    },
});

// In spite of their names, `mean` and `invstd` hold each rank's sums and sums of squares.
const Define<BatchNormGatherStatsUpdate> kGatherChannelSums({
    .contract = R"(input: any[batch, channels, *positions], mean: float[ranks, channels], invstd: like(mean),
                   running_mean: float[channels], running_var: float[channels], counts: float|index[ranks]
                   -> mean[channels], mean[channels])",
    .reference = [](const BatchNormGatherStatsUpdate& a) -> Tensors {
      const Tensor count = as_float(a.counts.to(at::kLong).sum());
      const Tensor mean = as_float(a.mean).sum(0) / count,
                   variance = as_float(a.invstd).sum(0) / count - mean * mean;
      const auto follow = [&](const Tensor& running, const Tensor& latest) {
        if (running.defined()) running.copy_(as_float(running).lerp(latest, a.momentum));
      };
      follow(a.running_mean, mean);
      follow(a.running_var, variance * count / (count - 1));
      return {mean, (variance + a.eps).rsqrt()};
    },
});

const Define<NpuRenormBackward> kRenormBackward({
    .contract = "input: float|float64|complex64|complex128[first, +others], grad: like(input) -> like(grad)",
    .check =
        [](const auto& a, Sizes&) {
          c10::maybe_wrap_dim(a.dim, a.input.dim());
          ANYPU_EXPECT(a.p > 0 && a.maxnorm >= 0, "p must be positive, and maxnorm cannot be negative");
        },
    .reference =
        [](const NpuRenormBackward& a) {
          const Tensor wide = a.input.to(c10::promoteTypes(a.input.scalar_type(), at::kFloat));
          return differentiate(
              {wide}, [&](const Tensors& x) { return Tensors{x[0].renorm(a.p, a.dim, a.maxnorm)}; }, a.grad);
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
