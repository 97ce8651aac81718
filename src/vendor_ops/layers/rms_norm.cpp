#include <numeric>

#include "vendor_ops/cores/vector/kernels.h"
#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

// The shape of `rstd`, after checking `gamma` against the input.
c10::SymDimVector rstd_shape(const Call& call, const char* input) {
  const Tensor x = call.floating(input);
  const Tensor gamma = call.floating("gamma");
  const int64_t leading = x.dim() - gamma.dim();
  ANYPU_EXPECT(call, gamma.dim() > 0 && leading >= 0 && x.sym_sizes().slice(leading) == gamma.sym_sizes(),
               "the shape of gamma, ", gamma.sym_sizes(), ", must be the end of the input's, ",
               x.sym_sizes());
  c10::SymDimVector shape(x.sym_sizes());
  std::fill(shape.begin() + leading, shape.end(), 1);
  return shape;
}

Tensor mean_over(const Tensor& gamma, const Tensor& values) {
  c10::DimVector dims(gamma.dim());
  std::iota(dims.begin(), dims.end(), -gamma.dim());
  return values.mean(dims, /*keepdim=*/true);
}

void normalize(const Call& call, const Tensor& input) {
  const Tensor gamma = call.tensor("gamma");
  const double epsilon = call.real("epsilon");
  if (cpu::is_dense(input)) return cpu::rms_norm(input, gamma, epsilon, call.result(0), call.result(1));
  const Tensor x = as_float(input);
  call.result(1).copy_((mean_over(gamma, x * x) + epsilon).rsqrt());
  call.result(0).copy_(x * call.result(1) * gamma);
}

const Define kRmsNorm({
    .schema = "npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    .prepare = [](const Call& call) -> Values {
      const Tensor x = call.tensor("self");
      return {allocate(x), allocate(x, rstd_shape(call, "self"), at::kFloat)};
    },
    .compute = [](const Call& call) { normalize(call, call.tensor("self")); },
    .gradient = {.towards = {"self", "gamma"},
                 .keeps = {"self", "gamma"},
                 .keeps_results = {1},
                 .backward =
                     [](const Call& call, const std::vector<Tensor>& grads) {
                       return call.call("npu::npu_rms_norm_backward",
                                        {{"dy", grads[0]}, {"rstd", call.result(1)}});
                     }},
});

Values prepare_rms_norm_backward(const Call& call) {
  const Tensor x = call.tensor("self");
  call.expect_shape("rstd", rstd_shape(call, "self"));
  call.expect_shape("dy", x.sym_sizes());
  call.floating("dy");
  call.floating("rstd");
  return {allocate(x), allocate(x, call.tensor("gamma").sym_sizes(), at::kFloat)};
}

void compute_rms_norm_backward(const Call& call) {
  const Tensor x = call.tensor("self");
  const Tensor gamma = call.tensor("gamma");
  const Tensor rstd = as_float(call.tensor("rstd"));
  if (cpu::is_dense(x)) {
    return cpu::rms_norm_backward(call.tensor("dy"), x, gamma, rstd, call.result(0), call.result(1));
  }
  const Tensor dy = as_float(call.tensor("dy"));
  const Tensor normed = x * rstd;
  const Tensor scaled = dy * gamma;
  call.result(0).copy_((scaled - normed * mean_over(gamma, scaled * normed)) * rstd);
  call.result(1).copy_((dy * normed).sum_to_size(gamma.sizes()));
}

const Define kRmsNormBackward({
    .schema = "npu_rms_norm_backward(Tensor dy, Tensor self, Tensor gamma, Tensor rstd) -> (Tensor, Tensor)",
    .prepare = prepare_rms_norm_backward,
    .compute = compute_rms_norm_backward,
});

Values prepare_add_rms_norm(const Call& call) {
  const Tensor x = call.tensor("x1");
  call.expect_shape("x2", x.sym_sizes());
  call.expect_same_dtype("x2", "x1");
  return {allocate(x), allocate(x, rstd_shape(call, "x1"), at::kFloat), allocate(x)};
}

Values add_rms_norm_gradient(const Call& call, const std::vector<Tensor>& grads) {
  if (!grads[0].defined()) return {grads[1], grads[1], c10::IValue()};
  const Values norm = call.call("npu::npu_rms_norm_backward",
                                {{"dy", grads[0]}, {"self", call.result(2)}, {"rstd", call.result(1)}});
  const Tensor dx = grads[1].defined() ? norm[0].toTensor() + grads[1] : norm[0].toTensor();
  return {dx, dx, norm[1]};
}

const Define kAddRmsNorm({
    .schema = "npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06) "
              "-> (Tensor, Tensor, Tensor)",
    .prepare = prepare_add_rms_norm,
    .compute =
        [](const Call& call) {
          normalize(call, call.result(2).copy_(call.tensor("x1")).add_(call.tensor("x2")));
        },
    .gradient = {.towards = {"x1", "x2", "gamma"},
                 .from = {0, 2},
                 .keeps = {"gamma"},
                 .keeps_results = {1, 2},
                 .backward = add_rms_norm_gradient},
});

}  // namespace
}  // namespace anypu::vendor_ops
