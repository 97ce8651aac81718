// Attention for training on codes of 8 bits, with a scale for each block of tokens. A card also rounds the
// weights to 8 bits, tile by tile. Here they stay in float32.

#include <array>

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
  return {{{a.query, a.d_scale_q, 128}, {a.key, a.d_scale_k, 256}, {a.value, a.d_scale_v, attention_codes(a).name == "hifloat8" ? 512 : 256}}};
}

Outputs prepare_float8_attention(const NpuQuantFusionAttention& a) {
  const Extent query = extent_of(a.query, a.input_layout, 0), key = extent_of(a.key, a.input_layout, 0);
  ANYPU_EXPECT(query.heads == a.head_num && key.heads > 0 && query.heads % key.heads == 0,
               "the query must have head_num heads, which are a multiple of the key's");
  expect_shape("key", a.key, shape_in(a.input_layout, {query.batch, key.heads, key.length, query.width}));
  const auto [queries, keys, values] = scaled_operands(a);
  queries.check("d_scale_q", a.input_layout);
  keys.check("d_scale_k", a.input_layout);
  values.check("d_scale_v", a.input_layout);
  const Output statistics = Output::tensor({query.batch, query.heads, query.length, 1}, at::kFloat);
  const int64_t scores = is_abstract(a.query) ? 0 : (query.batch * query.heads * query.length * key.length).expect_int();
  return {Output::tensor(a.query.sym_sizes(), at::kHalf), statistics, statistics, Output::tensor({0}, at::kHalf),
          Output::known(0), Output::known(0), Output::known(scores)};
}

const Define<NpuQuantFusionAttention> kFloat8Attention({
    .contract = R"(input_layout = 'BNSD'|'BSND', query: float8_e4m3fn|float8_e5m2|hifloat8[a, b, c, width] as query_dtype,
                   key: any[a, d, e, width] as query_dtype, value: like(key), d_scale_q: float32, d_scale_k: float32,
                   d_scale_v: float32, p_scale: float32)",
    .prepare = prepare_float8_attention,
    .compute =
        [](const NpuQuantFusionAttention& a, Results out) {
          const auto [queries, keys, values] = scaled_operands(a);
          const Dtype& dtype = attention_codes(a);
          Problem problem{.query = queries.values(a.input_layout, dtype), .key = keys.values(a.input_layout, codes::held_by("key", a.key, a.query_dtype)),
                          .value = values.values(a.input_layout, codes::held_by("value", a.value, a.query_dtype)), .scale = a.scale};
          problem.sequences = whole_sequences(problem.query.size(0), problem.query.size(2), problem.key.size(2));
          attend(problem, {by_heads(out[0], a.input_layout, a.head_num), out[1], out[2]});
        },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
