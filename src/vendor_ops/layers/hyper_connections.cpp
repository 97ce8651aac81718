// Manifold-constrained hyper-connections: several residual streams, mixed before and after a layer.

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

void check_streams(const Tensor& x) {
  ANYPU_EXPECT(x.dim() == 3 || x.dim() == 4, "x must have 3 or 4 dimensions, but has the shape ",
               x.sym_sizes());
}

Outputs prepare_mixing(const NpuMhcPre& a) {
  check_streams(a.x);
  ANYPU_EXPECT(a.x.sym_numel() > 0, "x cannot be empty");
  const c10::SymInt streams = a.x.sym_size(-2), mixes = a.phi.sym_size(0);
  const bool has_residual = a.alpha.sym_size(0) == 3;
  ANYPU_EXPECT(
      (has_residual || a.alpha.sym_size(0) == 2) && mixes == streams * (has_residual ? streams + 2 : 2),
      "for n streams, phi must have 2n rows and alpha 2 values, or 2n + n * n and 3, but they are ",
      a.phi.sym_sizes(), " and ", a.alpha.sym_sizes());
  const auto for_each_token = [&](c10::SymIntArrayRef own, at::ScalarType dtype = at::kFloat) {
    Output output = Output::tensor(a.x.sym_sizes().slice(0, a.x.dim() - 2), dtype);
    output.shape.append(own.begin(), own.end());
    return output;
  };
  Outputs outputs{for_each_token({a.x.sym_size(-1)}, a.x.scalar_type()), for_each_token({streams}),
                  has_residual ? for_each_token({streams, streams}) : Output::tensor({1}, at::kFloat)};
  for (const Output& kept : {for_each_token({}), for_each_token({mixes}), for_each_token({streams})}) {
    outputs.push_back(a.out_flag == 1 ? kept : Output::like({}));
  }
  return outputs;
}

// HF32 keeps 10 bits of the fraction, and rounds ties away from zero.
Tensor rounded_to_hf32(const Tensor& values) {
  constexpr int kLastPlace = 1 << 13;
  const Tensor rounded = (values.view(at::kInt) + kLastPlace / 2).bitwise_and_(-kLastPlace).view(at::kFloat);
  return rounded.where(values.isfinite(), values);
}

Tensors mix_streams(const NpuMhcPre& a) {
  const Tensor x = as_float(a.x);
  const int64_t streams = x.size(-2);
  const Tensor rstd = (x.square().mean({-2, -1}) + a.norm_eps).rsqrt();
  const auto factor = [&](const Tensor& values) {
    return a.inner_precise == 1 ? rounded_to_hf32(values) : values;
  };
  const Tensor mixes = factor(a.gamma.defined() ? x * a.gamma : x).flatten(-2).matmul(factor(a.phi).t());
  const auto part = [&](int64_t index, int64_t count) {
    return mixes.narrow(-1, index * streams, count) * rstd.unsqueeze(-1) * a.alpha[index] +
           a.bias.narrow(0, index * streams, count);
  };
  const Tensor before = part(0, streams).sigmoid() + a.hc_eps;
  const Tensor residual =
      a.alpha.size(0) == 3 ? part(2, streams * streams).unflatten(-1, {streams, streams}) : x.new_zeros({1});
  return {(before.unsqueeze(-1) * x).sum(-2), part(1, streams).sigmoid() * 2, residual, rstd, mixes, before};
}

const Define<NpuMhcPre> kMhcPre({
    .contract =
        R"(x: float16|bfloat16[*tokens, streams, width], phi: float32[mixes, streams*width], alpha: float32[parts],
                   bias: float32[mixes], gamma: float32[streams, width], out_flag = 1|0, inner_precise = 0|1)",
    .prepare = prepare_mixing,
    .reference = mix_streams,
    .gradient =
        R"(npu_mhc_pre_backward(grad_h_in=grad[0], grad_h_post=grad[1], grad_h_res=grad[2], inv_rms=result[3],
                                        h_mix=result[4], h_pre=result[5], h_post=result[1]) -> x, phi, alpha, bias, gamma)",
});

// Not derived, since it has the gates in place of their bias.
Tensors mixing_gradients(const NpuMhcPreBackward& a) {
  const int64_t streams = a.x.size(-2);
  const auto rows = [&](const Tensor& values) { return as_float(values).flatten(0, a.x.dim() - 3); };
  const Tensor x = rows(a.x), dinput = rows(a.grad_h_in).unsqueeze(1), rstd = rows(a.inv_rms).unsqueeze(1),
               mixes = rows(a.h_mix);
  const Tensor before = rows(a.h_pre), opened = before - a.hc_eps, after = rows(a.h_post);
  const Tensors dparts{(dinput * x).sum(2) * opened * (1 - opened),
                       rows(a.grad_h_post) * after * (1 - after / 2), rows(a.grad_h_res).flatten(1)};
  Tensors dalpha, dnormed;
  for (int64_t part = 0; part < 3; ++part) {
    dalpha.push_back((dparts[part] * mixes.narrow(1, part * streams, dparts[part].size(1)) * rstd).sum());
    dnormed.push_back(dparts[part] * a.alpha[part]);
  }
  const Tensor dmixes = at::cat(dnormed, 1) * rstd, dscaled = dmixes.mm(a.phi).view(x.sizes());
  const Tensor through_norm =
      (dmixes * mixes * rstd.square()).sum(1).view({-1, 1, 1}) * x / (streams * x.size(2));
  const Tensor dx =
      (a.gamma.defined() ? dscaled * a.gamma : dscaled) - through_norm + before.unsqueeze(2) * dinput;
  if (a.grad_x_post.defined()) dx.add_(rows(a.grad_x_post));
  return {dx.reshape(a.x.sizes()), dmixes.t().mm((a.gamma.defined() ? x * a.gamma : x).flatten(1)),
          at::stack(dalpha), at::cat(dparts, 1).sum(0),
          a.gamma.defined() ? (dscaled * x).sum(0) : x.new_zeros(x.sizes().slice(1))};
}

const Define<NpuMhcPreBackward> kMhcPreBackward({
    .contract =
        R"(inv_rms = given, x: float16|bfloat16[*tokens, streams, width], phi: float32[mixes, streams*width], alpha: float32[3],
                   grad_h_in: x[*tokens, width], grad_h_post: float32[*tokens, streams], grad_h_res: float32[*tokens, streams, streams],
                   inv_rms: float32[*tokens], h_mix: float32[*tokens, mixes], h_pre: like(grad_h_post), h_post: like(grad_h_post),
                   gamma: float32[streams, width], grad_x_post: like(x)
                   -> like(x), like(phi), like(alpha), float32[mixes], float32[streams, width])",
    .check =
        [](const auto& a, Sizes& sizes) {
          check_streams(a.x);
          ANYPU_EXPECT(a.x.sym_numel() > 0 && sizes["mixes"] == sizes["streams"] * (sizes["streams"] + 2),
                       "x cannot be empty, and for n streams phi must have 2n + n * n rows");
        },
    .reference = mixing_gradients,
});

const Define<NpuMhcPost> kMhcPost({
    .contract = R"(x: float16|bfloat16[*tokens, streams, width], h_res: float32[*tokens, streams, streams],
                   h_out: x[*tokens, width], h_post: float32[*tokens, streams] -> like(x))",
    .check = [](const auto& a, Sizes&) { check_streams(a.x); },
    .reference = [](const auto& a) -> Tensors {
      const Tensor residual = a.h_res.defined() ? a.h_res.transpose(-1, -2).matmul(as_float(a.x)) : a.x;
      return {residual + a.h_post.unsqueeze(-1) * a.h_out.unsqueeze(-2)};
    },
    .gradient = "npu_mhc_post_backward(grad_y=grad[0]) -> x, h_res, h_out, h_post",
});

const Define<NpuMhcPostBackward> kMhcPostBackward({
    .contract =
        R"(x: float16|bfloat16[*tokens, streams, width], grad_y: like(x), h_res: float32[*tokens, streams, streams],
                   h_out: x[*tokens, width], h_post: float32[*tokens, streams]
                   -> like(x), float32[*tokens, streams, streams], like(h_out), like(h_post))",
    .check = [](const auto& a, Sizes&) { check_streams(a.x); },
    .reference = [](const auto& a) -> Tensors {
      const Tensor grad = as_float(a.grad_y), dresidual = as_float(a.x).matmul(grad.mT());
      return {a.h_res.defined() ? a.h_res.matmul(grad) : grad,
              a.h_res.defined() ? dresidual : dresidual.zero_(), (grad * a.h_post.unsqueeze(-1)).sum(-2),
              (grad * a.h_out.unsqueeze(-2)).sum(-1)};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
