// Attention to the keys that an indexer has picked.

#include <ATen/ops/cat.h>

#include "vendor_ops/cores/codes.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/latent/schemas.h"
#include "vendor_ops/latent/sparse_batch.h"

namespace anypu::vendor_ops::attention {
namespace {

SparseBatch attended_batch(const auto& a) {
  return {a.query,        a.key,       a.block_table, a.actual_seq_lengths_query, a.actual_seq_lengths_kv,
          a.layout_query, a.layout_kv, a.sparse_mode};
}

void check_picked(const SparseBatch& a, const Tensor& indices, int64_t run) {
  check_batch(a);
  ANYPU_EXPECT(indices.sym_numel() > 0, "sparse_indices cannot be empty");
  ANYPU_EXPECT(run > 0, "sparse_block_size must be positive, but is ", run);
}

// An index stands for a run of keys, and a negative one for none.
Tensor unpicked(const Tensor& indices, int64_t run, int64_t keys) {
  const int64_t runs = (keys + run - 1) / run;
  const Tensor places = indices.squeeze(1).to(at::kLong);
  const Tensor hidden = places.new_ones({places.size(0), runs + 1}, at::kBool);
  hidden.scatter_(1, places.clamp_max(runs).masked_fill_(places < 0, runs), false);
  return hidden.repeat_interleave(run, 1).narrow(1, 0, keys);
}

Tensor as_one_batch(const Tensor& tokens) { return tokens.transpose(0, 1).unsqueeze(0); }

Tensor statistic_of(const SparseBatch& a, const Tensor& all, const Sequence& sequence) {
  return as_one_batch(queries_of(a, all.squeeze(-3), sequence).unsqueeze(2));
}

// One sequence's attention. `key` and `value` are its own.
Problem picked_problem(const SparseBatch& batch, const auto& a, const Sequence& sequence, const Tensor& query,
                       const std::pair<Tensor, Tensor>& key_and_value) {
  return {
      .query = as_one_batch(queries_of(batch, query, sequence)),
      .key = as_one_batch(key_and_value.first.unsqueeze(1)),
      .value = as_one_batch(key_and_value.second.unsqueeze(1)),
      .sequences = {{0, 0, 0, sequence.queries, 0, sequence.keys, sequence.lowest, sequence.highest}},
      .scale = a.scale_value,
      .mask = unpicked(queries_of(batch, a.sparse_indices, sequence), a.sparse_block_size, sequence.keys)};
}

// `keys_and_values` gives those of a sequence. The results are in the query's layout, and the statistics may
// be empty.
void attend_to_picked(const auto& a, const Tensor& query,
                      c10::function_ref<std::pair<Tensor, Tensor>(const Sequence&)> keys_and_values,
                      Results out) {
  const SparseBatch batch = attended_batch(a);
  for (const Tensor& result : out) result.zero_();
  for (const Sequence& sequence : sparse_sequences(batch)) {
    Problem problem = picked_problem(batch, a, sequence, query, keys_and_values(sequence));
    problem.sink = a.sinks;
    const auto statistic = [&](size_t index) {
      if (index >= out.size() || out[index].numel() == 0)
        return query.new_empty({1, query.size(-2), sequence.queries, 1}, at::kFloat);
      return statistic_of(batch, out[index], sequence);
    };
    attend(problem, {as_one_batch(queries_of(batch, out[0], sequence)), statistic(1), statistic(2)});
  }
}

Tensor query_with_rope(const auto& a) {
  return a.query_rope.defined() ? at::cat({a.query, a.query_rope}, -1) : a.query;
}

std::pair<Tensor, Tensor> keys_with_rope(const SparseBatch& batch, const auto& a, const Sequence& sequence) {
  Tensor key = keys_of(batch, a.key, sequence);
  if (a.key_rope.defined()) key = at::cat({key, keys_of(batch, a.key_rope, sequence)}, 1);
  return {key, keys_of(batch, a.value, sequence)};
}

// Also makes the checks that both directions share.
Output sparse_statistic(const SparseBatch& batch, const auto& a) {
  check_picked(batch, a.sparse_indices, a.sparse_block_size);
  ANYPU_EXPECT(a.query_rope.defined() == a.key_rope.defined(), "query_rope and key_rope must come together");
  Output statistic = Output::tensor(a.query.sym_sizes().slice(0, a.query.dim() - 1), at::kFloat);
  statistic.shape.insert(statistic.shape.end() - 2, c10::SymInt(1));
  return statistic;
}

#define ANYPU_SPARSE_TENSORS                                                                        \
  "query: float16|bfloat16[*queries, heads, width], key: query[*keys, 1, width], value: like(key)," \
  "query_rope: query[*queries, heads, rope_width], key_rope: query[*keys, 1, rope_width],"          \
  "sparse_indices: int32[*queries, 1, picked],"

const Define<NpuSparseFlashAttention> kSparseAttention({
    .contract = ANYPU_SPARSE ANYPU_SPARSE_TENSORS
    "actual_seq_lengths_kv: int32[key_lengths], attention_mode = 2|0, sinks: float32[heads]",
    .prepare = [](const auto& a) -> Outputs {
      Output statistic = sparse_statistic(attended_batch(a), a);
      if (!a.return_softmax_lse) statistic.shape = {0};
      return {Output::like(a.query), statistic, statistic};
    },
    .compute =
        [](const auto& a, Results out) {
          const auto own_keys = [&](const Sequence& each) {
            return keys_with_rope(attended_batch(a), a, each);
          };
          attend_to_picked(a, query_with_rope(a), own_keys, out);
        },
    .picks = [](const auto& a, const Tensor& whole) { return sparse_part(attended_batch(a), whole); },
    .gradient = R"(
        npu_sparse_flash_attention_grad(d_out=grad[0], out=result[0], softmax_max=result[1], softmax_sum=result[2],
                                        actual_seq_qlen=actual_seq_lengths_query,
                                        actual_seq_kvlen=actual_seq_lengths_kv, layout=layout_query)
        -> query, key, value, query_rope, key_rope)",
});

SparseBatch unpaged_batch(const NpuSparseFlashAttentionGrad& a) {
  const std::string_view layout = a.layout.value_or("BSND");
  return {a.query,
          a.key,
          {},
          a.actual_seq_qlen,
          a.actual_seq_kvlen,
          layout,
          layout,
          a.sparse_mode.value_or(kBottomRightCausal)};
}

void differentiate_picked(const NpuSparseFlashAttentionGrad& a, Results out) {
  const SparseBatch batch = unpaged_batch(a);
  const Tensor query = query_with_rope(a);
  const int64_t width = a.query.size(-1);
  for (const Tensor& result : out) result.zero_();
  for (const Sequence& sequence : sparse_sequences(batch)) {
    if (sequence.queries == 0 || sequence.keys == 0) continue;
    const Problem problem = picked_problem(batch, a, sequence, query, keys_with_rope(batch, a, sequence));
    const auto rows = [&](const Tensor& all) { return as_one_batch(queries_of(batch, all, sequence)); };
    const auto keys = [&](const Tensor& all) {
      return as_one_batch(keys_of(batch, all, sequence).unsqueeze(1));
    };
    const Gradients whole{query.new_empty(problem.query.sizes()), query.new_empty(problem.key.sizes()),
                          keys(out[2])};
    attend_backward(problem,
                    {rows(a.out), statistic_of(batch, a.softmax_max, sequence).contiguous(),
                     statistic_of(batch, a.softmax_sum, sequence).contiguous()},
                    rows(a.d_out), whole);
    rows(out[0]).copy_(whole.query.slice(3, 0, width));
    keys(out[1]).copy_(whole.key.slice(3, 0, width));
    if (!a.query_rope.defined()) continue;
    rows(out[3]).copy_(whole.query.slice(3, width));
    keys(out[4]).copy_(whole.key.slice(3, width));
  }
}

const Define<NpuSparseFlashAttentionGrad> kSparseAttentionGrad({
    .contract = ANYPU_SPARSE_GRADIENT ANYPU_SPARSE_TENSORS
    R"(actual_seq_qlen: int32[sequences], actual_seq_kvlen: int32[sequences], d_out: like(query),
       out: like(query), softmax_max: float32, softmax_sum: float32)",
    .prepare = [](const auto& a) -> Outputs {
      const Output statistic = sparse_statistic(unpaged_batch(a), a);
      ANYPU_EXPECT(a.softmax_max.sym_numel() > 0, "the forward call needs return_softmax_lse=True");
      vendor_ops::expect_shape("softmax_max", a.softmax_max, {statistic.shape});
      vendor_ops::expect_shape("softmax_sum", a.softmax_sum, {statistic.shape});
      const auto like_or_empty = [&](const Tensor& rope) {
        return rope.defined() ? Output::like(rope) : Output::tensor({0}, a.query.scalar_type());
      };
      return {Output::like(a.query), Output::like(a.key), Output::like(a.value), like_or_empty(a.query_rope),
              like_or_empty(a.key_rope)};
    },
    .compute = differentiate_picked,
});

#undef ANYPU_SPARSE_TENSORS

// A token's bytes are its latent's codes, its rope part in the query's dtype, and a float32 scale for each
// tile of codes.
std::pair<Tensor, Tensor> unpacked_tokens(const NpuKvQuantSparseFlashAttention& a, const Sequence& sequence) {
  const SparseBatch batch = attended_batch(a);
  const int64_t width = a.query.size(-1) - a.rope_head_dim, end_of_rope = width + 2 * a.rope_head_dim;
  const Tensor key = keys_of(batch, a.key, sequence);
  const auto bytes_as = [&](int64_t begin, int64_t end, at::ScalarType dtype) {
    return as_float(key.slice(1, begin, end).clone(at::MemoryFormat::Contiguous).view(dtype));
  };
  const Tensor scales = bytes_as(end_of_rope, key.size(1), at::kFloat).repeat_interleave(a.tile_size, 1);
  const Dtype& dtype = codes::held_by("key", key, a.key_dtype);
  const auto latent = [&](const Tensor& tokens) {
    // A card multiplies matrices in the query's dtype.
    return as_float((codes::decode(tokens.narrow(1, 0, width), dtype) * scales).to(a.query.scalar_type()));
  };
  return {at::cat({latent(key), bytes_as(width, end_of_rope, a.query.scalar_type())}, 1),
          latent(keys_of(batch, a.value, sequence))};
}

const Define<NpuKvQuantSparseFlashAttention> kQuantizedSparseAttention({
    .contract = ANYPU_SPARSE
    R"(actual_seq_lengths_kv: int32[key_lengths], attention_mode = 2, key_quant_mode = 2,
                value_quant_mode = 2, quant_scale_repo_mode = 1, tile_size = 128, rope_head_dim = 64,
                unsupported('the scales lie in the key': key_dequant_scale, value_dequant_scale),
                key_dtype: hifloat8, value_dtype: hifloat8,
                query: float16|bfloat16[*queries, heads, width], key: int8|uint8|float8_e4m3fn[*keys, 1, bytes],
                value: key[*keys, 1, value_bytes], sparse_indices: int32[*queries, 1, picked], sinks: float32[heads]
                -> query[*queries, heads, latent])",
    .check =
        [](const auto& a, Sizes& sizes) {
          check_picked(attended_batch(a), a.sparse_indices, a.sparse_block_size);
          ANYPU_EXPECT_OR(
              kType,
              a.key_dtype == a.value_dtype && a.key_dtype.has_value() == (a.key.scalar_type() == at::kByte),
              "key and value of uint8, and no others, must both be named as torch_npu.hifloat8");
          const c10::SymInt latent = sizes["width"] - a.rope_head_dim;
          ANYPU_EXPECT(latent > 0 && latent % a.tile_size == 0 && sizes["value_bytes"] >= latent &&
                           sizes["bytes"] == latent + 2 * a.rope_head_dim + latent / a.tile_size * 4,
                       "key of shape ", a.key.sym_sizes(), " and value of shape ", a.value.sym_sizes(),
                       " must hold the codes, the rope part and the scales for a query of shape ",
                       a.query.sym_sizes());
          sizes.set("latent", latent);
        },
    .compute =
        [](const auto& a, Results out) {
          attend_to_picked(
              a, a.query, [&](const Sequence& sequence) { return unpacked_tokens(a, sequence); }, out);
        },
    .picks = [](const auto& a, const Tensor& whole) { return sparse_part(attended_batch(a), whole); },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
