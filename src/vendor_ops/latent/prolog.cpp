// All of latent attention before the scores: it makes the absorbed queries, and fills the caches.

#include "vendor_ops/cores/attention/rotation.h"
#include "vendor_ops/latent/latent_cache.h"
#include "vendor_ops/latent/schemas.h"

namespace anypu::vendor_ops::attention {
namespace {

bool is_int8(const Tensor& tensor) { return tensor.scalar_type() == at::kChar; }

// Rows of values, or of int8 codes with a scale each.
struct Rows {
  static Rows quantized(const Tensor& values) {
    const Tensor scales = values.abs().amax(-1, /*keepdim=*/true) / 127;
    return {(values / scales).nan_to_num(0).round(), scales};
  }

  // Sums of codes are exact in float64.
  Tensor times(const Tensor& weight, const Tensor& column_scales) const {
    if (!scales.defined()) return as_float(values).matmul(as_float(weight));
    return as_float(values.to(at::kDouble).matmul(weight.to(at::kDouble))) * scales * column_scales;
  }

  Tensor values, scales;
};

// With int8 tokens and an int8 cache, the queries are int8 too.
bool quantizes_queries(const auto& a) { return is_int8(a.token_x) && is_int8(a.kv_cache); }

void check_prolog(const auto& a, Sizes& sizes) {
  ANYPU_EXPECT(a.token_x.dim() == 2 || a.token_x.dim() == 3,
               "token_x must have 2 or 3 dimensions, but has the shape ", a.token_x.sym_sizes());
  const c10::SymInt rope = sizes["pairs"] * 2;
  ANYPU_EXPECT(sizes["heads"] > 0 && sizes["up"] == sizes["heads"] * (sizes["width"] + rope) &&
                   sizes["down"] == sizes["latent"] + rope,
               "weight_uq_qr must give each head its width and the rope part, and weight_dkv_kr the latent "
               "and the rope part, but they are ",
               a.weight_uq_qr.sym_sizes(), " and ", a.weight_dkv_kr.sym_sizes());
  for (const Tensor& scale : {a.dequant_scale_x, a.dequant_scale_w_dq, a.dequant_scale_w_dkv_kr}) {
    ANYPU_EXPECT(scale.defined() == is_int8(a.token_x),
                 "the scales of token_x, weight_dq and weight_dkv_kr go with int8 tokens");
  }
  ANYPU_EXPECT(a.dequant_scale_w_uq_qr.defined() == is_int8(a.weight_uq_qr) &&
                   (is_int8(a.weight_uq_qr) || !is_int8(a.token_x)),
               "weight_uq_qr must be int8 if token_x is, and has a scale only then");
  ANYPU_EXPECT(!a.dequant_scale_x.defined() || sizes["scales"] == sizes["tokens"],
               "dequant_scale_x must have a row for each token");
  ANYPU_EXPECT(!quantizes_queries(a) || (a.quant_scale_ckv.defined() && a.quant_scale_ckv.sym_numel() > 0),
               "an int8 kv_cache needs quant_scale_ckv");
  check_latent_cache("kv_cache", a.kv_cache, a.cache_mode, a.quant_scale_ckv);
  check_latent_cache("kr_cache", a.kr_cache, a.cache_mode, a.quant_scale_ckr);
}

Output for_each_token(const Tensor& tokens, c10::SymIntArrayRef own, at::ScalarType dtype) {
  Output output = Output::tensor(tokens.sym_sizes().slice(0, tokens.dim() - 1), dtype);
  output.shape.append(own.begin(), own.end());
  return output;
}

c10::SymInt token_count(const Tensor& tokens) {
  return c10::multiply_integers(tokens.sym_sizes().slice(0, tokens.dim() - 1));
}

// Where the queries have no scales, the result for them has `placeholder` values.
Outputs query_outputs(const auto& a, int64_t placeholder) {
  const c10::SymInt heads = a.weight_uk.sym_size(0);
  return {for_each_token(a.token_x, {heads, a.weight_uk.sym_size(2)},
                         quantizes_queries(a) ? at::kChar : at::kBFloat16),
          for_each_token(a.token_x, {heads, a.rope_sin.sym_size(-1)}, at::kBFloat16),
          quantizes_queries(a) ? Output::tensor({token_count(a.token_x), heads, 1}, at::kFloat)
                               : Output::tensor({placeholder}, at::kFloat)};
}

// In the order of the third version's results. The second has the first three.
void compute_prolog(const auto& a, double query_factor, double key_factor, Results out) {
  const Rows x{a.token_x.flatten(0, -2), a.dequant_scale_x};
  const Tensor cos = a.rope_cos.flatten(0, -2), sin = a.rope_sin.flatten(0, -2),
               slots = a.cache_index.flatten();
  const int64_t heads = a.weight_uk.size(0), width = a.weight_uk.size(1), latent = a.weight_uk.size(2);

  const Tensor down = x.times(a.weight_dkv_kr, a.dequant_scale_w_dkv_kr);
  write_latent("cache_index", a.kv_cache, a.cache_mode,
               rms_normed(down.narrow(1, 0, latent), a.rmsnorm_gamma_ckv, a.rmsnorm_epsilon_ckv) * key_factor,
               a.quant_scale_ckv, slots);
  write_latent("cache_index", a.kr_cache, a.cache_mode, rotated_apart(down.slice(1, latent), cos, sin),
               a.quant_scale_ckr, slots);

  Rows normed{
      rms_normed(x.times(a.weight_dq, a.dequant_scale_w_dq), a.rmsnorm_gamma_cq, a.rmsnorm_epsilon_cq) *
      query_factor};
  if (is_int8(a.weight_uq_qr))
    normed =
        Rows::quantized(a.smooth_scales_cq.defined() ? normed.values * a.smooth_scales_cq : normed.values);
  const Tensor up = normed.times(a.weight_uq_qr, a.dequant_scale_w_uq_qr).unflatten(1, {heads, -1});
  Rows query{up.narrow(2, 0, width).transpose(0, 1).bmm(as_float(a.weight_uk)).transpose(0, 1)};
  Tensor rope = rotated_apart(up.slice(2, width), cos.unsqueeze(1), sin.unsqueeze(1));
  if (quantizes_queries(a)) {
    query = Rows::quantized(query.values);
    // Attention adds the rope part's scores to those of the codes, before it scales them.
    rope = rope * a.quant_scale_ckv.flatten()[0] / query.scales;
  }
  const Tensors values{query.values, rope, query.scales, normed.values, normed.scales};
  for (size_t i = 0; i < out.size(); ++i) {
    if (out[i].numel() == 0) continue;
    if (values[i].defined()) {
      out[i].copy_(values[i].reshape(out[i].sizes()));
    } else {
      out[i].zero_();
    }
  }
}

#define ANYPU_PROLOG                                                                                         \
  "cache_mode = 'PA_BSND'|'PA_NZ', token_x: bfloat16|int8[+tokens, hidden], weight_dq: token_x[hidden, "     \
  "rank], "                                                                                                  \
  "weight_uq_qr: bfloat16|int8[rank, up], weight_uk: bfloat16[heads, width, latent], weight_dkv_kr: "        \
  "token_x[hidden, down], "                                                                                  \
  "rmsnorm_gamma_cq: bfloat16[rank], rmsnorm_gamma_ckv: bfloat16[latent], rope_sin: bfloat16[*tokens, "      \
  "2*pairs], "                                                                                               \
  "rope_cos: like(rope_sin), cache_index = given, cache_index: int64[*tokens], "                             \
  "kv_cache: bfloat16|int8[blocks, block_size, 1, latent], kr_cache: bfloat16|int8[blocks, block_size, 1, "  \
  "2*pairs], "                                                                                               \
  "dequant_scale_x: float32[scales, 1], dequant_scale_w_dq: float32[1, rank], dequant_scale_w_uq_qr: "       \
  "float32[1, up], "                                                                                         \
  "dequant_scale_w_dkv_kr: float32[1, down], smooth_scales_cq: float32[1, rank], quant_scale_ckv: float32, " \
  "quant_scale_ckr: float32"

const Define<NpuMlaProlog> kPrologV1({
    .contract = "token_x: bfloat16, " ANYPU_PROLOG,
    .check = check_prolog<NpuMlaProlog>,
    .prepare =
        [](const auto& a) {
          Outputs outputs = query_outputs(a, 0);
          outputs.pop_back();
          return outputs;
        },
    .compute = [](const auto& a, Results out) { compute_prolog(a, 1, 1, out); },
    .picks = [](const auto& a,
                const Tensor& whole) { return latent_part(whole, a.cache_mode, a.cache_index); },
});

const Define<NpuMlaPrologV2> kPrologV2({
    .contract = ANYPU_PROLOG,
    .check = check_prolog<NpuMlaPrologV2>,
    .prepare = [](const auto& a) { return query_outputs(a, 1); },
    .compute = [](const auto& a, Results out) { compute_prolog(a, 1, 1, out); },
    .picks = [](const auto& a,
                const Tensor& whole) { return latent_part(whole, a.cache_mode, a.cache_index); },
});

Outputs prepare_prolog(const NpuMlaPrologV3& a) {
  const int64_t weights = int64_t{is_int8(a.weight_uq_qr)} + is_int8(a.token_x),
                queries = quantizes_queries(a) ? 1 : 0;
  const int64_t cache = is_int8(a.kv_cache) ? 2 - queries : 0;
  ANYPU_EXPECT(
      a.weight_quant_mode == weights && a.kv_cache_quant_mode == cache && a.query_quant_mode == queries,
      "for these dtypes weight_quant_mode, kv_cache_quant_mode and query_quant_mode must be ", weights, ", ",
      cache, " and ", queries);
  Outputs outputs = query_outputs(a, 0);
  const at::ScalarType dtype = a.weight_uq_qr.scalar_type();
  outputs.push_back(a.query_norm_flag ? for_each_token(a.token_x, {a.weight_dq.sym_size(1)}, dtype)
                                      : Output::tensor({0}, dtype));
  outputs.push_back(a.query_norm_flag && weights > 0 ? Output::tensor({token_count(a.token_x), 1}, at::kFloat)
                                                     : Output::tensor({0}, at::kFloat));
  return outputs;
}

const Define<NpuMlaPrologV3> kPrologV3({
    .contract = ANYPU_PROLOG R"(, weight_quant_mode = 0|1|2, kv_cache_quant_mode = 0|1|2,
        unsupported('anypu lacks the cache of tiles': ckvkr_repo_mode, quant_scale_repo_mode, k_nope_clip_alpha))",
    .check = check_prolog<NpuMlaPrologV3>,
    .prepare = prepare_prolog,
    .compute = [](const auto& a, Results out) { compute_prolog(a, a.qc_qr_scale, a.kc_scale, out); },
    .picks = [](const auto& a,
                const Tensor& whole) { return latent_part(whole, a.cache_mode, a.cache_index); },
});

#undef ANYPU_PROLOG

}  // namespace
}  // namespace anypu::vendor_ops::attention
