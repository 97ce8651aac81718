// Attention, and parts of it, that hold all their scores at once.

#include <cmath>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/einsum.h>
#include <ATen/ops/linear.h>

#include "vendor_ops/attention/schemas.h"
#include "vendor_ops/cores/attention/dropout.h"

namespace anypu::vendor_ops::attention {
namespace {

Tensor through_softmax(const Tensor& grad, const Tensor& weights, int64_t dim) {
  const Tensor weighted = as_float(grad) * weights;
  return weighted - weights * weighted.sum(dim, /*keepdim=*/true);
}

const Define<NpuAttnSoftmaxInPlace> kSoftmaxOverScores({
    .contract = "input: float[+all]",
    .compute = [](const auto& a, Results) { a.input.copy_(a.input.softmax(-1, at::kFloat)); },
});

// Turns the weights into the gradient of their scores.
const Define<NpuAttnSoftmaxBackwardInPlace> kSoftmaxOverScoresBackward({
    .contract = "input: float[*batch, queries, keys], grad_output: input[*batch, queries, width], values: "
                "input[broadcast(batch), keys, width]",
    .compute =
        [](const auto& a, Results) {
          a.input.copy_(
              through_softmax(as_float(a.grad_output).matmul(as_float(a.values).mT()), a.input, -1));
        },
});

// Its mask has a byte for each element, in whole blocks of 128.
const Define<NpuDropoutWithAddSoftmax> kAddSoftmaxAndDrop({
    .contract = "input: float[+all], x1: like(input) -> uint8[bytes], like(input), like(input)",
    .check =
        [](const auto& a, Sizes& sizes) {
          c10::maybe_wrap_dim(a.dim, a.input.dim());
          ANYPU_EXPECT(a.prob >= 0 && a.prob <= 1, "prob must be from 0 to 1, but is ", a.prob);
          sizes.set("bytes", dropout_bytes(sizes["all"]) * 8);
        },
    .draws = [](const auto& a) { return a.prob > 0; },
    .compute =
        [](const NpuDropoutWithAddSoftmax& a, Results out) {
          const Tensor weights = as_float(a.x1).add(a.input, a.alpha).softmax(a.dim);
          const Tensor kept = out[0].zero_().narrow(0, 0, weights.numel()).view(weights.sizes()).fill_(1);
          out[1].copy_(weights);
          if (a.prob > 0) {
            const Tensor factors =
                dropout_factors(a.call.numbers, {}, 1 - a.prob, 0, {1, 1, weights.numel()}, {0, 0, 1})
                    .view(weights.sizes())
                    .to(weights.device());
            kept.copy_(factors != 0);
            weights.mul_(factors);
          }
          out[2].copy_(weights);
        },
    .gradient = "grad[2], x1, result[0], result[1] -> input, x1",
    .backward =
        [](const NpuDropoutWithAddSoftmax& a, const Values& results, const Values& grads) {
          return a.call.call("npu::npu_dropout_with_add_softmax_backward",
                             {{"grad", grads[2]}, {"mask", results[0]}, {"softmax_out", results[1]}});
        },
});

const Define<NpuDropoutWithAddSoftmaxBackward> kAddSoftmaxAndDropBackward({
    .contract =
        "softmax_out: float[+all], grad: like(softmax_out), mask: uint8[bytes] -> like(grad), like(grad)",
    .check =
        [](const auto& a, Sizes& sizes) {
          c10::maybe_wrap_dim(a.dim, a.grad.dim());
          ANYPU_EXPECT(sizes["bytes"] >= sizes["all"], "mask must have a byte for each element");
        },
    .reference = [](const NpuDropoutWithAddSoftmaxBackward& a) -> Tensors {
      const Tensor is_dropped = a.mask.narrow(0, 0, a.grad.numel()).reshape(a.grad.sizes()) == 0;
      const Tensor grad = through_softmax((as_float(a.grad) / (1 - a.prob)).masked_fill_(is_dropped, 0),
                                          a.softmax_out, a.dim);
      return {grad * a.alpha, grad};
    },
});

// Swin's: x is [batch, windows, heads, queries, keys], where the first two may be one.
const Define<NpuMaskedSoftmaxWithRelPosBias> kWindowSoftmax({
    .contract = "x: float[+windows, heads, queries, keys], relative_pos_bias: x[*tables, heads, queries, "
                "keys], atten_mask: x[+masks, queries, keys] -> like(x)",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.x.dim() <= 5 && a.relative_pos_bias.dim() <= 5 && sizes["tables"] == 1,
                       "x must have 4 or 5 dimensions, and relative_pos_bias one table for each head");
          ANYPU_EXPECT(!a.atten_mask.defined() ||
                           (sizes["masks"] > 0 && (a.x.dim() == 5 ? a.x.sym_size(1) == sizes["masks"]
                                                                  : sizes["windows"] % sizes["masks"] == 0)),
                       "atten_mask must have one table for each window");
        },
    .reference = [](const NpuMaskedSoftmaxWithRelPosBias& a) -> Tensors {
      const Tensor scores =
          (as_float(a.x) * a.scale_value).flatten(0, -4).add_(a.relative_pos_bias.flatten(0, -3));
      if (a.atten_mask.defined()) {
        const Tensor masks = a.atten_mask.flatten(0, -3).unsqueeze(1);
        scores.unflatten(0, {scores.size(0) / masks.size(0), masks.size(0)}).add_(masks);
      }
      return {scores.softmax(-1).view(a.x.sizes())};
    },
});

// The pair (i, k) of a graph attends to the paths through each j.
Tensors attend_over_pairs(const NpuFusedFloydAttention& a) {
  const Tensor query = as_float(a.query_ik);
  Tensor scores =
      query.matmul(as_float(a.key_ij).mT()) + at::einsum("bhikc,bhjkc->bhikj", {query, as_float(a.key_jk)});
  if (a.atten_mask.defined()) scores = scores - (a.atten_mask != 0) * 4e9;
  scores = scores * a.scale_value;
  const Tensor max = scores.detach().amax(-1, /*keepdim=*/true), raised = (scores - max).exp(),
               sum = raised.sum(-1, /*keepdim=*/true);
  const Tensor weights = raised / sum;
  return {max.expand({-1, -1, -1, -1, 8}), sum.expand({-1, -1, -1, -1, 8}),
          weights.matmul(as_float(a.value_ij)) +
              at::einsum("bhikj,bhjkc->bhikc", {weights, as_float(a.value_jk)})};
}

#define ANYPU_PAIRS                                                                                      \
  "query_ik: float16|bfloat16[batch, heads, i, k, width], key_ij: query_ik[batch, heads, i, j, width],"  \
  "value_ij: like(key_ij), key_jk: query_ik[batch, heads, j, k, width], value_jk: float[shape(key_jk)]," \
  "atten_mask: bool|uint8[batch, 1, i, 1, j]"

const Define<NpuFusedFloydAttention> kPairAttention({
    .contract = ANYPU_PAIRS
    "-> float32[batch, heads, i, k, 8], float32[batch, heads, i, k, 8], like(query_ik)",
    .check = [](const auto&, Sizes& sizes) { ANYPU_EXPECT(sizes["j"] > 0, "the keys cannot be empty"); },
    .reference = attend_over_pairs,
    .gradient =
        R"(npu_fused_floyd_attention_backward(grad_output=grad[2], attention_out=result[2], softmax_max=result[0], softmax_sum=result[1])
                   -> query_ik, key_ij, value_ij, key_jk, value_jk)",
});

const Define<NpuFusedFloydAttentionBackward> kPairAttentionBackward({
    .contract = ANYPU_PAIRS R"(, grad_output: like(query_ik), attention_out: like(query_ik),
        softmax_max: float32[batch, heads, i, k, 8], softmax_sum: like(softmax_max)
        -> like(query_ik), like(key_ij), like(value_ij), like(key_jk), like(value_jk))",
    .check = [](const auto&, Sizes& sizes) { ANYPU_EXPECT(sizes["j"] > 0, "the keys cannot be empty"); },
    .reference =
        [](const auto& a) {
          return derive_gradients(a.call, NpuFusedFloydAttention::kSchema,
                                  {"query_ik", "key_ij", "value_ij", "key_jk", "value_jk"},
                                  {Tensor(), Tensor(), a.grad_output});
        },
});

#undef ANYPU_PAIRS

// Each step has the inputs' dtype, since the call returns them all.
Tensors attend_with_projections(const NpuMultiHeadAttention& a) {
  // A card also takes float32 weights beside half-precision tokens.
  const auto project = [](const Tensor& rows, const Tensor& weight, const Tensor& bias) {
    return at::linear(rows, weight.to(rows.scalar_type()),
                      bias.defined() ? bias.to(rows.scalar_type()) : bias);
  };
  const auto heads_of = [&](const Tensor& rows, int64_t length) {
    return rows.view({-1, length, a.attn_head_num, a.attn_dim_per_head}).transpose(1, 2).contiguous();
  };
  const Tensor query = heads_of(
      project(a.query, a.query_weight, a.query_bias) * (1 / std::sqrt(a.attn_dim_per_head)), a.tgt_len);
  const Tensor key = heads_of(project(a.key, a.key_weight, a.key_bias), a.src_len);
  const Tensor value = heads_of(project(a.value, a.value_weight, a.value_bias), a.src_len);
  const Tensor weights = (query.matmul(key.mT()) + a.attn_mask.detach())
                             .softmax(-1, a.softmax_use_float ? at::kFloat : query.scalar_type());
  const Values dropped = a.call.call(
      a.dropout_mask.defined() ? "npu::npu_dropout_do_mask" : "npu::_npu_dropout",
      {{"input", weights.to(query.scalar_type())}, {"mask", a.dropout_mask}, {"p", a.dropout_prob}});
  const Tensor context = dropped[0].toTensor().matmul(value).transpose(1, 2).flatten(2).flatten(0, 1);
  return {project(context, a.out_proj_weight, a.out_proj_bias),
          dropped[1].toTensor(),
          query.detach(),
          key.detach(),
          value.detach(),
          weights.detach(),
          dropped[0].toTensor().detach(),
          context.detach()};
}

const Define<NpuMultiHeadAttention> kAttentionWithProjections({
    .contract =
        R"(query: float[batch*tgt_len, attn_head_num*attn_dim_per_head], key: query[batch*src_len, attn_head_num*attn_dim_per_head],
        value: like(key), query_weight: float[attn_head_num*attn_dim_per_head, attn_head_num*attn_dim_per_head],
        key_weight: like(query_weight), value_weight: like(query_weight), out_proj_weight: like(query_weight),
        query_bias: float[attn_head_num*attn_dim_per_head], key_bias: float[attn_head_num*attn_dim_per_head],
        value_bias: float[attn_head_num*attn_dim_per_head], out_proj_bias: float[attn_head_num*attn_dim_per_head], attn_mask: query)",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.query.sym_numel() > 0 && a.key.sym_numel() > 0, "query and key cannot be empty");
          ANYPU_EXPECT(at::is_expandable_to(a.attn_mask.sym_sizes(),
                                            {sizes["batch"], a.attn_head_num, a.tgt_len, a.src_len}),
                       "attn_mask of shape ", a.attn_mask.sym_sizes(), " does not broadcast to the scores");
        },
    .draws = [](const auto& a) { return !a.dropout_mask.defined(); },
    .compose = attend_with_projections,
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
