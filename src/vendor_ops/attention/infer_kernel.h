#pragma once

#include "vendor_ops/framework/operator.h"

// Attention for inference, over keys that are given whole or lie in the blocks of a cache.
namespace anypu::vendor_ops::attention {

// How the keys, or the values, are quantized.
struct CacheSteps {
  Tensor scale, offset;
  int64_t mode = 0;
};

// For int8 queries, the scales after the first product, before the second and after it. For an int8 result,
// its scale and offset.
struct ProductSteps {
  Tensor scores, weights, sums, result_scale, result_offset;
};

// Keys and values that come before those of every sequence.
struct SharedPrefix {
  Tensor key, value;
  std::vector<c10::SymInt> length;
};

// One kernel serves several schemas. These are its arguments, by the names of the first.
struct Infer {
  Tensor query, key, value, query_rope, key_rope, pse_shift, atten_mask, block_table, sink;
  std::vector<c10::SymInt> actual_seq_lengths, actual_seq_lengths_kv;
  CacheSteps key_steps, value_steps;
  int64_t num_heads, num_key_value_heads;
  double scale;
  int64_t pre_tokens, next_tokens;
  std::string_view input_layout;
  int64_t sparse_mode, block_size;
  bool softmax_lse_flag;
  // Whether one query for each sequence goes to a kernel of its own.
  bool has_single_kernel = true;
  ProductSteps steps;
  // With these the tokens are aligned to the right, and end this far before the tensor does.
  Tensor query_padding_size, kv_padding_size;
  SharedPrefix prefix;
  // For latent attention in int8, a scale for each head of each query.
  Tensor query_scale;
};

// The hooks of its operators. See Operator.
Outputs prepare_infer_attention(const Infer& a);
Outputs prepare_workspace(const Infer& a);
Outputs prepare_only_outputs(const Infer& a, bool is_quantized, std::optional<int64_t> wanted = {});
Facts infer_facts(const Infer& a);
void compute_infer_attention(const Infer& a, Results out);
Tensor cached_tokens(const Infer& a, const Tensor& whole);

}  // namespace anypu::vendor_ops::attention
