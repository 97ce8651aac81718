// The indexer, which picks the keys that sparse attention sees.

#include <algorithm>

#include <ATen/ops/arange.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/latent/schemas.h"
#include "vendor_ops/latent/sparse_batch.h"

namespace anypu::vendor_ops::attention {
namespace {

// The indexer scores this many queries at a time.
constexpr int64_t kIndexerRows = 64;

SparseBatch indexed_batch(const auto& a) {
  return {a.query,        a.key,        a.block_table, a.actual_seq_lengths_query, a.actual_seq_lengths_key,
          a.layout_query, a.layout_key, a.sparse_mode};
}

Output picked_keys(const SparseBatch& a, const c10::SymInt& count, at::ScalarType dtype) {
  check_batch(a);
  ANYPU_EXPECT(count > 0, "sparse_count must be positive, but is ", count);
  Output output = Output::tensor(a.query.sym_sizes().slice(0, a.query.dim() - 2), dtype);
  output.shape.append({1, count});
  return output;
}

// The best keys come first, and -1 fills the places for which a query sees none. The scales may be undefined.
void pick_keys(const SparseBatch& a, const Tensor& weights, const Tensor& query_scale,
               const Tensor& key_scale, Results out) {
  const bool with_scores = out.size() == 2 && out[1].numel() > 0;
  out[0].fill_(-1);
  if (with_scores) out[1].fill_(-INFINITY);
  for (const Sequence& sequence : sparse_sequences(a)) {
    Tensor query = as_float(queries_of(a, a.query, sequence)), key = as_float(keys_of(a, a.key, sequence));
    if (query_scale.defined()) {
      query = query * queries_of(a, query_scale, sequence).unsqueeze(2);
      key = key * keys_of(a, key_scale.unsqueeze(-1), sequence);
    }
    const Tensor positions =
        at::arange(std::max(sequence.keys, sequence.queries), key.options().dtype(at::kLong));
    const int64_t count = std::min(sequence.keys, out[0].size(-1));
    for (int64_t first = 0; first < sequence.queries; first += kIndexerRows) {
      const auto rows = [&](const Tensor& all) {
        return all.narrow(0, first, std::min(kIndexerRows, sequence.queries - first));
      };
      const Tensor scores =
          (rows(query).matmul(key.t()).relu_() * rows(queries_of(a, weights, sequence)).unsqueeze(2)).sum(1);
      const Tensor hidden =
          positions.narrow(0, 0, sequence.keys) - rows(positions).unsqueeze(1) > sequence.highest;
      const auto [best, order] =
          scores.masked_fill_(hidden, -INFINITY).sort(/*stable=*/std::optional(true), 1, /*descending=*/true);
      const auto put = [&](const Tensor& result, const Tensor& values) {
        rows(queries_of(a, result, sequence))
            .squeeze(1)
            .narrow(1, 0, count)
            .copy_(values.narrow(1, 0, count));
      };
      put(out[0], order.masked_fill(hidden.gather(1, order), -1));
      if (with_scores) put(out[1], best);
    }
  }
}

const Define<NpuLightningIndexer> kIndexer({
    .contract = ANYPU_SPARSE
    R"(actual_seq_lengths_key: int32[key_lengths], query: float16|bfloat16[*queries, heads, width],
                key: query[*keys, 1, width], weights: query|float32[*queries, heads])",
    .prepare = [](const auto& a) -> Outputs {
      const Output scores = picked_keys(indexed_batch(a), a.sparse_count, a.query.scalar_type());
      return {Output::tensor(scores.shape, at::kInt),
              a.return_value ? scores : Output::tensor({0}, scores.dtype)};
    },
    .compute = [](const auto& a, Results out) { pick_keys(indexed_batch(a), a.weights, {}, {}, out); },
    .picks = [](const auto& a, const Tensor& whole) { return sparse_part(indexed_batch(a), whole); },
    .gradient = R"(npu_lightning_indexer_grad(dy=grad[1], sparse_indices=result[0], layout=layout_query)
                   -> query, key, weights)",
});

const Define<NpuQuantLightningIndexer> kQuantizedIndexer({
    .contract = ANYPU_SPARSE
    R"(actual_seq_lengths_key: int32[key_lengths], query_quant_mode = 0, key_quant_mode = 0,
                query: int8|float8_e4m3fn[*queries, heads, width], key: query[*keys, 1, width],
                weights: float16|bfloat16[*queries, heads], query_dequant_scale: float16|float32[*queries, heads],
                key_dequant_scale: query_dequant_scale[*keys, 1], query_dtype: query, key_dtype: query)",
    .prepare = [](const auto& a) -> Outputs {
      return {picked_keys(indexed_batch(a), a.sparse_count, at::kInt)};
    },
    .compute =
        [](const auto& a, Results out) {
          pick_keys(indexed_batch(a), a.weights, a.query_dequant_scale, a.key_dequant_scale, out);
        },
    .picks = [](const auto& a, const Tensor& whole) { return sparse_part(indexed_batch(a), whole); },
});

SparseBatch batch_to_differentiate(const NpuLightningIndexerGrad& a) {
  const std::string_view layout = a.layout.value_or("BSND");
  return {a.query, a.key, {}, a.actual_seq_lengths_query, a.actual_seq_lengths_key, layout, layout, 0};
}

// Only the indices say which scores count, so the mode does not matter.
void differentiate_scores(const NpuLightningIndexerGrad& a, Results out) {
  const SparseBatch batch = batch_to_differentiate(a);
  for (const Tensor& result : out) result.zero_();
  for (const Sequence& sequence : sparse_sequences(batch)) {
    const Tensor key = as_float(keys_of(batch, a.key, sequence)), to_key = key.new_zeros(key.sizes());
    for (int64_t first = 0; first < sequence.queries; first += kIndexerRows) {
      const int64_t count = std::min(kIndexerRows, sequence.queries - first);
      const auto rows = [&](const Tensor& all) {
        return queries_of(batch, all, sequence).narrow(0, first, count);
      };
      const Tensor places = rows(a.sparse_indices).flatten(1).to(at::kLong), query = as_float(rows(a.query));
      // One more column takes the places that name no key.
      const Tensor to_sums =
          key.new_zeros({count, sequence.keys + 1})
              .scatter_add_(1, places.clamp_max(sequence.keys).masked_fill_(places < 0, sequence.keys),
                            as_float(rows(a.dy).flatten(1)))
              .narrow(1, 0, sequence.keys)
              .unsqueeze(1);
      const Tensor scores = query.matmul(key.t()).relu_();
      const Tensor to_scores = (to_sums * rows(a.weights).unsqueeze(2)).masked_fill_(scores == 0, 0);
      rows(out[0]).copy_(to_scores.matmul(key));
      to_key.addmm_(to_scores.flatten(0, 1).t(), query.flatten(0, 1));
      rows(out[2]).copy_((scores * to_sums).sum(2));
    }
    keys_of(batch, out[1], sequence).copy_(to_key);
  }
}

const Define<NpuLightningIndexerGrad> kIndexerGrad({
    .contract = ANYPU_SPARSE_GRADIENT
    R"(actual_seq_lengths_query: int32[sequences], actual_seq_lengths_key: int32[sequences],
       query: float16|bfloat16[*queries, heads, width], key: query[*keys, 1, width],
       weights: query|float32[*queries, heads], sparse_indices: int32[+picks], dy: query)",
    .prepare = [](const auto& a) -> Outputs {
      // The forward call's results have a dimension for the key's one head, and the manual's do not.
      const c10::SymDimVector with_head =
          picked_keys(batch_to_differentiate(a), a.sparse_indices.sym_size(-1), at::kInt).shape;
      c10::SymDimVector without = with_head;
      without.erase(without.end() - 2);
      vendor_ops::expect_shape("sparse_indices", a.sparse_indices, {with_head, without});
      vendor_ops::expect_shape("dy", a.dy, {with_head, without});
      return {Output::like(a.query), Output::like(a.key), Output::like(a.weights)};
    },
    .compute = differentiate_scores,
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
