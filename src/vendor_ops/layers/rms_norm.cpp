#include <numeric>

#include "vendor_ops/cores/vector/kernels.h"
#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

Tensor mean_over(const Tensor& gamma, const Tensor& values) {
  c10::DimVector dims(gamma.dim());
  std::iota(dims.begin(), dims.end(), -gamma.dim());
  return values.mean(dims, /*keepdim=*/true);
}

Tensors rms_norm(const Tensor& input, const Tensor& gamma, double epsilon) {
  const Tensor x = as_float(input);
  const Tensor rstd = (mean_over(gamma, x * x) + epsilon).rsqrt();
  return {x * rstd * gamma, rstd};
}

const Define<NpuRmsNorm> kRmsNorm({
    .contract = R"(gamma: float[+width], input: float[*rows, *width], split(rows)
                   -> like(input), float32[*rows, ones(width)])",
    .reference = [](const auto& a) { return rms_norm(a.input, a.gamma, a.epsilon); },
    .fast = [](const auto& a,
               Results out) { return cpu::rms_norm(a.input, a.gamma, a.epsilon, out[0], out[1]); },
    .gradient = "npu_rms_norm_backward(dy=grad[0], rstd=result[1]) -> input, gamma",
});

const Define<NpuGemmaRmsNorm> kGemmaRmsNorm({
    .contract = R"(gamma: float[+width], input: float[*rows, *width], split(rows)
                   -> like(input), float32[*rows, ones(width)])",
    .reference = [](const auto& a) { return rms_norm(a.input, as_float(a.gamma) + 1, a.epsilon); },
});

// Not derived, since it must use the `rstd` that it is given.
const Define<NpuRmsNormBackward> kRmsNormBackward({
    .contract = R"(gamma: float[+width], input: float[*rows, *width], dy: float[*rows, *width],
                   rstd: float[*rows, ones(width)], split(rows) -> like(input), float32[*width])",
    .reference = [](const auto& a) -> Tensors {
      const Tensor dy = as_float(a.dy), normed = as_float(a.input) * a.rstd, scaled = dy * a.gamma;
      return {(scaled - normed * mean_over(a.gamma, scaled * normed)) * a.rstd,
              (dy * normed).sum_to_size(a.gamma.sizes())};
    },
    .fast =
        [](const auto& a, Results out) {
          return cpu::rms_norm_backward(a.dy, a.input, a.gamma, a.rstd, out[0], out[1]);
        },
});

Values add_rms_norm_backward(const NpuAddRmsNorm& a, const Values& results, const Values& grads) {
  const Tensor& through_sum = grads[2].toTensor();
  if (!grads[0].toTensor().defined()) return {through_sum, through_sum, c10::IValue()};
  const Values norm = a.call.call("npu::npu_rms_norm_backward",
                                  {{"dy", grads[0]}, {"input", results[2]}, {"rstd", results[1]}});
  const Tensor dx = through_sum.defined() ? norm[0].toTensor() + through_sum : norm[0].toTensor();
  return {dx, dx, norm[1]};
}

const Define<NpuAddRmsNorm> kAddRmsNorm({
    .contract = R"(gamma: float[+width], x1: float[*rows, *width], x2: like(x1), split(rows)
                   -> like(x1), float32[*rows, ones(width)], like(x1))",
    .reference = [](const auto& a) -> Tensors {
      const Tensor sum = a.x1 + a.x2;
      const Tensors normed = rms_norm(sum, a.gamma, a.epsilon);
      return {normed[0], normed[1], sum};
    },
    .fast =
        [](const auto& a, Results out) {
          return cpu::is_dense(out[2]) &&
                 cpu::rms_norm(out[2].copy_(a.x1).add_(a.x2), a.gamma, a.epsilon, out[0], out[1]);
        },
    .gradient = "grad[0], grad[2], gamma, result[1], result[2] -> x1, x2, gamma",
    .backward = add_rms_norm_backward,
});

// The norm takes the place of x1, and the sum that of x2.
const Define<NpuAddRmsNormV2> kAddRmsNormOverInputs({
    .contract = "gamma: float[+width], x1: gamma[*rows, *width], x2: like(x1) -> float32[*rows, ones(width)]",
    .reference = [](const auto& a) -> Tensors {
      const Tensors normed = rms_norm(a.x2.add_(a.x1), a.gamma, a.epsilon);
      a.x1.copy_(normed[0]);
      return {normed[1]};
    },
});

const Define<NpuAddRmsNormV2Functional> kAddRmsNormOverCopies({
    .contract = R"(gamma: float[+width], x1: gamma[*rows, *width], x2: like(x1), split(rows)
                   -> float32[*rows, ones(width)], like(x1), like(x1))",
    .reference = [](const auto& a) -> Tensors {
      const Tensor sum = a.x1 + a.x2;
      const Tensors normed = rms_norm(sum, a.gamma, a.epsilon);
      return {normed[1], normed[0], sum};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
