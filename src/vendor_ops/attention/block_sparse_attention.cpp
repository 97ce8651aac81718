// Attention for training in which queries see only some blocks of the keys.

#include <algorithm>

#include "vendor_ops/attention/schemas.h"
#include "vendor_ops/cores/attention/attention.h"
#include "vendor_ops/cores/attention/layouts.h"
#include "vendor_ops/cores/expectations.h"

namespace anypu::vendor_ops::attention {
namespace {

// The gradient's wrapper has a default.
int64_t block_side(const auto& a, size_t side) {
  return a.block_shape.size() < 2 ? 128 : a.block_shape[side];
}

// Its lengths are each sequence's own.
Sequences block_sparse_sequences(const auto& a) {
  const bool is_packed = a.q_input_layout == "TND";
  const int64_t queries = a.query.size(is_packed ? 0 : 2), keys = a.key.size(is_packed ? 0 : 2);
  Sequences sequences = is_packed ? packed_sequences(a.actual_seq_lengths, a.actual_seq_lengths_kv)
                                  : whole_sequences(a.query.size(0), queries, keys);
  ANYPU_EXPECT(a.block_sparse_mask.size(0) == std::ssize(sequences) &&
                   (a.actual_seq_lengths.empty() || a.actual_seq_lengths.size() == sequences.size()),
               "block_sparse_mask and the lengths must have an entry for each of the ", sequences.size(),
               " sequences");
  for (Sequence& sequence : sequences) {
    if (!a.actual_seq_lengths.empty()) {
      sequence.queries = a.actual_seq_lengths[sequence.index];
      sequence.keys = a.actual_seq_lengths_kv[sequence.index];
    }
    ANYPU_EXPECT(std::min(sequence.queries, sequence.keys) >= 0 &&
                     sequence.first_query + sequence.queries <= queries &&
                     sequence.first_key + sequence.keys <= keys &&
                     sequence.queries <= a.block_sparse_mask.size(2) * block_side(a, 0) &&
                     sequence.keys <= a.block_sparse_mask.size(3) * block_side(a, 1),
                 "the tensors and block_sparse_mask do not cover sequence ", sequence.index, ", with ",
                 sequence.queries, " queries and ", sequence.keys, " keys");
  }
  return sequences;
}

template <typename Arguments>
void check_block_sparse(const Arguments& a, Sizes& sizes) {
  ANYPU_EXPECT(a.num_key_value_heads > 0 && sizes["heads"] % a.num_key_value_heads == 0, "the query's ",
               sizes["heads"], " heads must be a multiple of num_key_value_heads");
  ANYPU_EXPECT(block_side(a, 0) > 0 && block_side(a, 1) > 0, "block_shape must be positive");
  ANYPU_EXPECT(a.actual_seq_lengths.size() == a.actual_seq_lengths_kv.size() &&
                   (a.q_input_layout != "TND" || !a.actual_seq_lengths.empty()),
               "actual_seq_lengths and actual_seq_lengths_kv must come together, and TND needs them");
  if (!is_abstract(a.query)) block_sparse_sequences(a);
}

Tensor sparse_heads(const auto& a, const Tensor& tensor) {
  return by_heads(tensor, a.q_input_layout, tensor.size(1));
}

Problem block_sparse_problem(const auto& a) {
  return {.query = sparse_heads(a, a.query),
          .key = sparse_heads(a, a.key),
          .value = sparse_heads(a, a.value),
          .sequences = block_sparse_sequences(a),
          .scale = a.scale_value,
          .mask = a.block_sparse_mask == 0,
          .mask_rows = block_side(a, 0),
          .mask_keys = block_side(a, 1)};
}

#define ANYPU_BLOCKS_IN_TND                                                                                \
  " when q_input_layout = 'TND', kv_input_layout = 'TND', query: float16|bfloat16[queries, heads, width]," \
  "key: query[keys, num_key_value_heads, width], value: like(key),"                                        \
  "block_sparse_mask: int8|uint8|bool[sequences, heads, rows, columns]"
#define ANYPU_BLOCKS_IN_BNSD                                                                                 \
  " when q_input_layout = 'BNSD', kv_input_layout = 'BNSD', query: float16|bfloat16[batch, heads, queries, " \
  "width],"                                                                                                  \
  "key: query[batch, num_key_value_heads, keys, width], value: like(key),"                                   \
  "block_sparse_mask: int8|uint8|bool[batch, heads, rows, columns]"

// The second result is there whatever `softmax_lse_flag` says.
const Define<NpuBlockSparseAttention> kBlockSparseAttention({
    .contract = "inner_precise = 0|1, block_shape = given" ANYPU_BLOCKS_IN_TND
                "-> like(query), float32[queries, heads, 1]" ANYPU_BLOCKS_IN_BNSD
                "-> like(query), float32[batch, heads, queries, 1]",
    .check = check_block_sparse,
    .compute =
        [](const auto& a, Results out) {
          const Tensor max = sparse_heads(a, out[1]), sum = max.new_empty(max.sizes());
          attend(block_sparse_problem(a), {sparse_heads(a, out[0]), max, sum});
          max.add_(sum.log_());
        },
    .gradient = "npu_block_sparse_attention_backward(d_out=grad[0], attention_out=result[0], "
                "softmax_lse=result[1]) -> query, key, value",
});

#define ANYPU_BLOCK_GRADIENTS \
  ", d_out: like(query), attention_out: like(query) -> like(query), like(key), like(value)"

const Define<NpuBlockSparseAttentionBackward> kBlockSparseAttentionBackward({
    .contract = ANYPU_BLOCKS_IN_TND
    ", softmax_lse: float32[queries, heads, 1]" ANYPU_BLOCK_GRADIENTS ANYPU_BLOCKS_IN_BNSD
    ", softmax_lse: float32[batch, heads, queries, 1]" ANYPU_BLOCK_GRADIENTS,
    .check = check_block_sparse,
    .compute =
        [](const auto& a, Results out) {
          const Tensor max = sparse_heads(a, a.softmax_lse);
          attend_backward(block_sparse_problem(a),
                          {sparse_heads(a, a.attention_out), max, max.new_ones(max.sizes())},
                          sparse_heads(a, a.d_out),
                          {sparse_heads(a, out[0]), sparse_heads(a, out[1]), sparse_heads(a, out[2])});
        },
});

#undef ANYPU_BLOCK_GRADIENTS
#undef ANYPU_BLOCKS_IN_BNSD
#undef ANYPU_BLOCKS_IN_TND

// Native sparse attention: each query names its blocks, for each head of the keys.

Sequences selecting_sequences(const auto& a) {
  return packed_sequences(lengths_from_totals("actual_seq_qlen", a.actual_seq_qlen, a.query.size(0)),
                          lengths_from_totals("actual_seq_kvlen", a.actual_seq_kvlen, a.key.size(0)));
}

template <typename Arguments>
void check_selection(const Arguments& a, Sizes& sizes) {
  ANYPU_EXPECT(sizes["key_heads"] > 0 && sizes["head_num"] % sizes["key_heads"] == 0,
               "head_num must be a multiple of the key's ", sizes["key_heads"], " heads");
  ANYPU_EXPECT(a.select_block_size > 0, "select_block_size must be positive");
  ANYPU_EXPECT(!a.actual_seq_qlen.empty() && a.actual_seq_qlen.size() == a.actual_seq_kvlen.size(),
               "actual_seq_qlen and actual_seq_kvlen must be equally long, and not empty");
  if (!is_abstract(a.query)) selecting_sequences(a);
}

Tensor packed_heads(const Tensor& tokens) { return by_heads(tokens, "TND", tokens.size(1)); }

Problem selecting_problem(const auto& a) {
  Problem problem{.query = packed_heads(a.query),
                  .key = packed_heads(a.key),
                  .value = packed_heads(a.value),
                  .sequences = selecting_sequences(a),
                  .scale = a.scale_value,
                  .mask_keys = a.select_block_size};
  const auto blocks_in = [&](int64_t keys) { return (keys + a.select_block_size - 1) / a.select_block_size; };
  const Tensor hidden =
      a.query.new_ones({std::ssize(problem.sequences), a.key.size(1),
                        std::ranges::max(problem.sequences, {}, &Sequence::queries).queries,
                        blocks_in(std::ranges::max(problem.sequences, {}, &Sequence::keys).keys)},
                       at::kBool);
  for (const Sequence& sequence : problem.sequences) {
    const Tensor chosen =
        a.topk_indices.narrow(0, sequence.first_query, sequence.queries).transpose(0, 1).to(at::kLong);
    expect_within("topk_indices", chosen, 0, blocks_in(sequence.keys));
    hidden[sequence.index].scatter_(2, chosen, false);
  }
  problem.mask = hidden.repeat_interleave(a.head_num / a.key.size(1), 1);
  // The wrapper asks for this mode, which the mask only stands for.
  if (a.atten_mask.defined()) set_visible_keys(problem.sequences, kTopLeftCausal, 0, 0);
  return problem;
}

#define ANYPU_SELECTION                                                                                      \
  "query: float16|bfloat16[queries, head_num, width], key: query[keys, key_heads, width],"                   \
  "value: query[keys, key_heads, value_width], topk_indices: int32[queries, key_heads, select_block_count]," \
  "atten_mask: bool|uint8"

const Define<NpuNsaSelectAttention> kSelectingAttention({
    .contract = ANYPU_SELECTION
    "-> query[queries, head_num, value_width], float32[queries, head_num, 8], float32[queries, head_num, 8]",
    .check = check_selection,
    .compute =
        [](const auto& a, Results out) {
          attend(selecting_problem(a), {packed_heads(out[0]), packed_heads(out[1]), packed_heads(out[2])});
        },
    .gradient = "npu_nsa_select_attention_grad(grad=grad[0], attention_out=result[0], softmax_max=result[1], "
                "softmax_sum=result[2]) -> query, key, value",
});

const Define<NpuNsaSelectAttentionGrad> kSelectingAttentionGrad({
    .contract = ANYPU_SELECTION R"(, grad: query[queries, head_num, value_width], attention_out: like(grad),
        softmax_max: float32[queries, head_num, 8], softmax_sum: like(softmax_max) -> like(query), like(key), like(value))",
    .check = check_selection,
    .compute =
        [](const auto& a, Results out) {
          attend_backward(
              selecting_problem(a),
              {packed_heads(a.attention_out), packed_heads(a.softmax_max), packed_heads(a.softmax_sum)},
              packed_heads(a.grad), {packed_heads(out[0]), packed_heads(out[1]), packed_heads(out[2])});
        },
});

#undef ANYPU_SELECTION

}  // namespace
}  // namespace anypu::vendor_ops::attention
