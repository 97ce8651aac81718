// Attention for training on codes of 8 bits, with a scale for each block of tokens. Going forward a card also
// rounds the weights to 8 bits, tile by tile. Here they stay in float32.

#include <array>
#include <utility>

#include "vendor_ops/attention/schemas.h"
#include "vendor_ops/cores/attention/attention.h"
#include "vendor_ops/cores/attention/layouts.h"
#include "vendor_ops/cores/codes.h"

namespace anypu::vendor_ops::attention {
namespace {

// One of the operands. Its scales are [batch, heads, blocks, 1].
struct ScaledBlocks {
  void check(const char* name, std::string_view layout) const {
    const Extent extent = extent_of(stored, layout, 0);
    expect_shape(name, scales, {extent.batch, extent.heads, (extent.length + block - 1) / block, 1});
  }

  Tensor values(std::string_view layout, const Dtype& dtype) const {
    const Tensor decoded = by_heads(codes::decode(stored, dtype), layout, scales.size(1));
    return decoded * scales.repeat_interleave(block, 2).narrow(2, 0, decoded.size(2));
  }

  Tensor stored, scales;
  int64_t block;
};

const Dtype& attention_codes(const auto& a) { return codes::held_by("query", a.query, a.query_dtype); }

std::array<ScaledBlocks, 3> scaled_operands(const NpuQuantFusionAttention& a) {
  return {{{a.query, a.d_scale_q, 128},
           {a.key, a.d_scale_k, 256},
           {a.value, a.d_scale_v, attention_codes(a).name == "hifloat8" ? 512 : 256}}};
}

constexpr int64_t kGradientBlock = 512;

std::array<ScaledBlocks, 3> scaled_operands(const NpuQuantFusionAttentionBackward& a) {
  return {{{a.query, a.d_scale_q, kGradientBlock},
           {a.key, a.d_scale_k, kGradientBlock},
           {a.value, a.d_scale_v, kGradientBlock}}};
}

// Gives the extents of the query and the key.
std::pair<Extent, Extent> checked_operands(const auto& a) {
  const Extent query = extent_of(a.query, a.input_layout, 0), key = extent_of(a.key, a.input_layout, 0);
  ANYPU_EXPECT(query.heads == a.head_num && key.heads > 0 && query.heads % key.heads == 0,
               "the query must have head_num heads, which are a multiple of the key's");
  expect_shape("key", a.key, shape_in(a.input_layout, {query.batch, key.heads, key.length, query.width}));
  const auto [queries, keys, values] = scaled_operands(a);
  queries.check("d_scale_q", a.input_layout);
  keys.check("d_scale_k", a.input_layout);
  values.check("d_scale_v", a.input_layout);
  return {query, key};
}

// In float32, by heads.
std::array<Tensor, 3> decoded_operands(const auto& a) {
  const auto [queries, keys, values] = scaled_operands(a);
  const Dtype& dtype = attention_codes(a);
  return {queries.values(a.input_layout, dtype), keys.values(a.input_layout, dtype),
          values.values(a.input_layout, dtype)};
}

#define ANYPU_SCALED_OPERANDS                                                                              \
  "input_layout = 'BNSD'|'BSND', query_dtype = given, query: float8_e4m3fn|float8_e5m2|hifloat8[a, b, c, " \
  "width] as query_dtype,"                                                                                 \
  "key: any[a, d, e, width] as query_dtype, value: like(key), d_scale_q: float32, d_scale_k: float32, "    \
  "d_scale_v: float32,"                                                                                    \
  "p_scale: float32[1]"

const Define<NpuQuantFusionAttention> kFloat8Attention({
    .contract = ANYPU_SCALED_OPERANDS,
    .prepare = [](const auto& a) -> Outputs {
      const auto [query, key] = checked_operands(a);
      const Output statistics = Output::tensor({query.batch, query.heads, query.length, 1}, at::kFloat);
      const int64_t scores =
          is_abstract(a.query) ? 0 : (query.batch * query.heads * query.length * key.length).expect_int();
      return {Output::tensor(a.query.sym_sizes(), at::kBFloat16),
              statistics,
              statistics,
              Output::tensor({0}, at::kBFloat16),
              Output::known(0),
              Output::known(0),
              Output::known(scores)};
    },
    .compute =
        [](const NpuQuantFusionAttention& a, Results out) {
          const auto [query, key, value] = decoded_operands(a);
          attend({.query = query,
                  .key = key,
                  .value = value,
                  .sequences = whole_sequences(query.size(0), query.size(2), key.size(2)),
                  .scale = a.scale},
                 {by_heads(out[0], a.input_layout, a.head_num), out[1], out[2]});
        },
});

// The weights and the gradient of the scores are rounded too, each under one scale.
void compute_float8_gradients(const NpuQuantFusionAttentionBackward& a, Results out) {
  const Dtype& dtype = attention_codes(a);
  const auto rounded = [&](const Tensor& values, const Tensor& scale) {
    return codes::decode(
               codes::encode(values * scale, dtype,
                             codes::rounding_of(dtype.name == "hifloat8" ? "round" : "rint", dtype)),
               dtype) /
           scale;
  };
  const auto [query, key, value] = decoded_operands(a);
  const Tensor dy = ScaledBlocks{a.dy, a.d_scale_dy, kGradientBlock}.values(a.input_layout, dtype);
  const Tensor shared = (dy * by_heads(a.attention_in, a.input_layout, a.head_num)).sum(3, /*keepdim=*/true);
  const Tensor dquery = query.new_empty(query.sizes()), dkey = key.new_zeros(key.sizes()),
               dvalue = key.new_zeros(key.sizes());
  for (int64_t batch = 0; batch < query.size(0); ++batch) {
    for (int64_t head = 0; head < a.head_num; ++head) {
      const auto keys = [&](const Tensor& all) { return all[batch][head / (a.head_num / key.size(1))]; };
      for (int64_t first = 0; first < query.size(2); first += kGradientBlock) {
        const auto rows = [&](const Tensor& all) {
          return all[batch][head].slice(0, first, first + kGradientBlock);
        };
        const Tensor weights = rows(query)
                                   .mm(keys(key).t())
                                   .mul_(a.scale_value)
                                   .sub_(rows(a.softmax_max))
                                   .exp_()
                                   .div_(rows(a.softmax_sum));
        const Tensor dscores =
            rounded(rows(dy).mm(keys(value).t()).sub_(rows(shared)).mul_(weights), a.ds_scale)
                .mul_(a.scale_value);
        rows(dquery).copy_(dscores.mm(keys(key)));
        keys(dkey).addmm_(dscores.t(), rows(query));
        keys(dvalue).addmm_(rounded(weights, a.p_scale).t(), rows(dy));
      }
    }
  }
  const std::array gradients{dquery, dkey, dvalue};
  for (size_t i = 0; i < gradients.size(); ++i)
    by_heads(out[i], a.input_layout, gradients[i].size(1)).copy_(gradients[i]);
}

const Define<NpuQuantFusionAttentionBackward> kFloat8AttentionBackward({
    .contract = ANYPU_SCALED_OPERANDS R"(, dy: like(query), d_scale_dy: float32, ds_scale: float32[1],
        attention_in: float[shape(query)], softmax_max: float32, softmax_sum: float32, p_scale = given, ds_scale = given,
        attention_in = given, softmax_max = given, softmax_sum = given)",
    .prepare = [](const auto& a) -> Outputs {
      const Extent query = checked_operands(a).first;
      expect_shape("softmax_max", a.softmax_max, {query.batch, query.heads, query.length, 1});
      expect_shape("softmax_sum", a.softmax_sum, {query.batch, query.heads, query.length, 1});
      ScaledBlocks{a.dy, a.d_scale_dy, kGradientBlock}.check("d_scale_dy", a.input_layout);
      const Output like_key = Output::tensor(a.key.sym_sizes(), at::kBFloat16), none = Output::like({});
      return {Output::tensor(a.query.sym_sizes(), at::kBFloat16),
              like_key,
              like_key,
              none,
              none,
              none,
              Output::tensor({0}, at::kFloat)};
    },
    .compute = compute_float8_gradients,
});

#undef ANYPU_SCALED_OPERANDS

}  // namespace
}  // namespace anypu::vendor_ops::attention
