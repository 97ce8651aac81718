// Manifold-constrained hyper-connections: several residual streams, mixed before and after a layer.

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

Tensors mix_streams(const NpuMhcPre& a) {
  const Tensor x = as_float(a.x);
  const int64_t streams = x.size(-2);
  const Tensor rstd = (x.square().mean({-2, -1}) + a.norm_eps).rsqrt();
  const Tensor mixes = (a.gamma.defined() ? x * a.gamma : x).flatten(-2).matmul(a.phi.t());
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
});

const Define<NpuMhcPost> kMhcPost({
    .contract = R"(x: float16|bfloat16[*tokens, streams, width], h_res: float32[*tokens, streams, streams],
                   h_out: x[*tokens, width], h_post: float32[*tokens, streams] -> like(x))",
    .check = [](const auto& a, Sizes&) { check_streams(a.x); },
    .reference = [](const auto& a) -> Tensors {
      const Tensor residual = a.h_res.defined() ? a.h_res.transpose(-1, -2).matmul(as_float(a.x)) : a.x;
      return {residual + a.h_post.unsqueeze(-1) * a.h_out.unsqueeze(-2)};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
