// Sparse attention: an indexer picks keys for each query, and attention sees only those.

#include <algorithm>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "vendor_ops/cores/attention/attention.h"
#include "vendor_ops/cores/attention/cache.h"
#include "vendor_ops/cores/attention/layouts.h"
#include "vendor_ops/cores/codes.h"
#include "vendor_ops/latent/schemas.h"

namespace anypu::vendor_ops::attention {
namespace {

// The indexer scores this many queries at a time.
constexpr int64_t kIndexerRows = 64;

// Where the sequences lie. The key has one head, and the lengths are on the device.
struct SparseBatch {
  bool is_packed() const { return query_layout == "TND"; }
  bool is_paged() const { return key_layout == "PA_BSND"; }

  Tensor query, key, table, query_lengths, key_lengths;
  std::string_view query_layout, key_layout;
  int64_t mode;
};

SparseBatch indexed_batch(const auto& a) {
  return {a.query,        a.key,        a.block_table, a.actual_seq_lengths_query, a.actual_seq_lengths_key,
          a.layout_query, a.layout_key, a.sparse_mode};
}

SparseBatch attended_batch(const auto& a) {
  return {a.query,        a.key,       a.block_table, a.actual_seq_lengths_query, a.actual_seq_lengths_kv,
          a.layout_query, a.layout_kv, a.sparse_mode};
}

void check_batch(const SparseBatch& a) {
  ANYPU_EXPECT(a.is_paged() || a.key_layout == a.query_layout,
               "the key's layout must be PA_BSND or the query's, but is ", a.key_layout);
  expect_rank("query", a.query, a.query_layout);
  expect_rank("key", a.key, a.is_paged() ? "BSND" : a.key_layout);
  ANYPU_EXPECT(a.query.sym_numel() > 0 && a.key.sym_numel() > 0, "query and key cannot be empty");
  ANYPU_EXPECT(a.is_paged() == a.table.defined(), "block_table goes with the layout PA_BSND");
  ANYPU_EXPECT(a.query_lengths.defined() || !a.is_packed(), "TND needs the lengths of the queries");
  ANYPU_EXPECT(a.key_lengths.defined() || a.key_layout == "BSND", a.key_layout,
               " needs the lengths of the keys");
  const c10::SymInt count = a.is_packed() ? a.query_lengths.sym_size(0) : a.query.sym_size(0);
  for (const Tensor& rows :
       {a.table, a.query_lengths, a.key_lengths, a.key_layout == "BSND" ? a.key : Tensor()}) {
    ANYPU_EXPECT(!rows.defined() || rows.sym_size(0) == count, "there are ", count,
                 " sequences, but a tensor of shape ", rows.sym_sizes(), " for them");
  }
}

std::vector<int64_t> sparse_lengths(const char* name, const Tensor& given, bool are_totals, int64_t count,
                                    int64_t room) {
  if (!given.defined()) return std::vector(count, room);
  std::vector<int64_t> lengths = indices_in(given);
  if (are_totals) return lengths_from_totals(name, lengths, room);
  for (const int64_t length : lengths) {
    ANYPU_EXPECT_VALUE(length >= 0 && length <= room, name, " hold ", length, ", but there is room for ",
                       room, " tokens");
  }
  return lengths;
}

Sequences sparse_sequences(const SparseBatch& a) {
  const std::vector<int64_t> queries = sparse_lengths("the lengths of the queries", a.query_lengths,
                                                      a.is_packed(), a.query.size(0), a.query.size(-3));
  const std::vector<int64_t> keys =
      sparse_lengths("the lengths of the keys", a.key_lengths, a.key_layout == "TND", a.query.size(0),
                     a.key.size(-3) * (a.is_paged() ? a.table.size(1) : 1));
  Sequences sequences = packed_sequences(queries, keys);
  for (Sequence& sequence : sequences) {
    if (!a.is_packed()) sequence = {sequence.index, sequence.index, 0, sequence.queries, 0, sequence.keys};
  }
  if (a.mode == kBottomRightCausal) set_visible_keys(sequences, a.mode, 0, 0);
  return sequences;
}

// As [queries, ...], from a tensor in the query's layout.
Tensor queries_of(const SparseBatch& a, const Tensor& all, const Sequence& sequence) {
  return (a.is_packed() ? all : all[sequence.index]).narrow(0, sequence.first_query, sequence.queries);
}

// As [keys, width], from a tensor in the key's.
Tensor keys_of(const SparseBatch& a, const Tensor& all, const Sequence& sequence) {
  if (!a.is_paged())
    return (a.is_packed() ? all : all[sequence.index])
        .narrow(0, sequence.first_key, sequence.keys)
        .squeeze(1);
  const Tensor keys = read_slots(all, slots_in(all, a.table[sequence.index], sequence.keys));
  ANYPU_EXPECT_VALUE(keys.size(0) == sequence.keys, "the table gives sequence ", sequence.index,
                     " a block that the cache lacks");
  return keys.squeeze(1);
}

Tensor sparse_part(const SparseBatch& a, const Tensor& whole) {
  if (!a.is_paged()) return whole;
  const Tensor cache = whole.dim() == 3 ? whole.unsqueeze(3) : whole;
  const std::vector<int64_t> lengths = indices_in(a.key_lengths);
  Tensors slots{a.table.new_empty({0}, at::kLong)};
  for (int64_t i = 0; i < std::ssize(lengths); ++i) {
    slots.push_back(slots_in(cache, a.table[i], std::min(lengths[i], cache.size(1) * a.table.size(1))));
  }
  return read_slots(cache, at::cat(slots));
}

Output picked_keys(const SparseBatch& a, int64_t count, at::ScalarType dtype) {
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

#define ANYPU_SPARSE                                                                              \
  "unsupported('the kernel has no band': pre_tokens, next_tokens), layout_query = 'BSND'|'TND', " \
  "sparse_mode = 3|0, "                                                                           \
  "block_table: int32[table_rows, columns], actual_seq_lengths_query: int32[query_lengths], "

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

// `keys_and_values` gives those of a sequence. The results are in the query's layout, and the statistics may
// be empty.
void attend_to_picked(const SparseBatch& a, const Tensor& query, const Tensor& indices, int64_t run,
                      double scale, const Tensor& sink,
                      c10::function_ref<std::pair<Tensor, Tensor>(const Sequence&)> keys_and_values,
                      Results out) {
  for (const Tensor& result : out) result.zero_();
  const auto as_batch = [](const Tensor& tokens) { return tokens.transpose(0, 1).unsqueeze(0); };
  for (const Sequence& sequence : sparse_sequences(a)) {
    const auto [key, value] = keys_and_values(sequence);
    const Problem problem{
        .query = as_batch(queries_of(a, query, sequence)),
        .key = as_batch(key.unsqueeze(1)),
        .value = as_batch(value.unsqueeze(1)),
        .sequences = {{0, 0, 0, sequence.queries, 0, sequence.keys, sequence.lowest, sequence.highest}},
        .scale = scale,
        .mask = unpicked(queries_of(a, indices, sequence), run, sequence.keys),
        .sink = sink};
    const auto statistic = [&](size_t index) {
      if (index >= out.size() || out[index].numel() == 0)
        return query.new_empty({1, query.size(-2), sequence.queries, 1}, at::kFloat);
      return as_batch(queries_of(a, out[index].squeeze(-3), sequence).unsqueeze(2));
    };
    attend(problem, {as_batch(queries_of(a, out[0], sequence)), statistic(1), statistic(2)});
  }
}

const Define<NpuSparseFlashAttention> kSparseAttention({
    .contract = ANYPU_SPARSE R"(actual_seq_lengths_kv: int32[key_lengths], attention_mode = 2|0,
                query: float16|bfloat16[*queries, heads, width], key: query[*keys, 1, width], value: like(key),
                query_rope: query[*queries, heads, rope_width], key_rope: query[*keys, 1, rope_width],
                sparse_indices: int32[*queries, 1, picked], sinks: float32[heads])",
    .prepare = [](const auto& a) -> Outputs {
      check_picked(attended_batch(a), a.sparse_indices, a.sparse_block_size);
      ANYPU_EXPECT(a.query_rope.defined() == a.key_rope.defined(),
                   "query_rope and key_rope must come together");
      Output statistic = Output::tensor(a.query.sym_sizes().slice(0, a.query.dim() - 1), at::kFloat);
      statistic.shape.insert(statistic.shape.end() - 2, c10::SymInt(1));
      if (!a.return_softmax_lse) statistic.shape = {0};
      return {Output::like(a.query), statistic, statistic};
    },
    .compute =
        [](const auto& a, Results out) {
          const SparseBatch batch = attended_batch(a);
          const auto keys_and_values = [&](const Sequence& sequence) {
            Tensor key = keys_of(batch, a.key, sequence);
            if (a.key_rope.defined()) key = at::cat({key, keys_of(batch, a.key_rope, sequence)}, 1);
            return std::pair(key, keys_of(batch, a.value, sequence));
          };
          const Tensor query = a.query_rope.defined() ? at::cat({a.query, a.query_rope}, -1) : a.query;
          attend_to_picked(batch, query, a.sparse_indices, a.sparse_block_size, a.scale_value, a.sinks,
                           keys_and_values, out);
        },
    .picks = [](const auto& a, const Tensor& whole) { return sparse_part(attended_batch(a), whole); },
});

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
              attended_batch(a), a.query, a.sparse_indices, a.sparse_block_size, a.scale_value, a.sinks,
              [&](const Sequence& sequence) { return unpacked_tokens(a, sequence); }, out);
        },
    .picks = [](const auto& a, const Tensor& whole) { return sparse_part(attended_batch(a), whole); },
});

#undef ANYPU_SPARSE

}  // namespace
}  // namespace anypu::vendor_ops::attention
