// The schemas that the kernel of inference attention serves.

#include "vendor_ops/attention/infer_kernel.h"
#include "vendor_ops/attention/schemas.h"

namespace anypu::vendor_ops::attention {
namespace {

// These hold the key's, and then the value's.
void share_steps(Infer& call, const Tensor& scale, const Tensor& offset, int64_t mode) {
  if (!scale.defined()) return;
  const auto part = [](const Tensor& both, int64_t which) {
    return both.defined() ? both.narrow(0, which, 1) : both;
  };
  call.key_steps = {part(scale, 0), part(offset, 0), mode};
  call.value_steps = {part(scale, 1), part(offset, 1), mode};
}

Infer first_version(const auto& a) {
  Infer call{a.query,
             a.key,
             a.value,
             a.query_rope,
             a.key_rope,
             a.pse_shift,
             a.atten_mask,
             a.block_table,
             {},
             a.actual_seq_lengths,
             a.actual_seq_lengths_kv,
             {a.key_antiquant_scale, a.key_antiquant_offset, a.key_antiquant_mode},
             {a.value_antiquant_scale, a.value_antiquant_offset, a.value_antiquant_mode},
             a.num_heads,
             a.num_key_value_heads,
             a.scale,
             a.pre_tokens,
             a.next_tokens,
             a.input_layout,
             a.sparse_mode,
             a.block_size,
             a.softmax_lse_flag};
  call.steps = {a.dequant_scale1, a.quant_scale1, a.dequant_scale2, a.quant_scale2, a.quant_offset2};
  call.query_padding_size = a.query_padding_size;
  call.kv_padding_size = a.kv_padding_size;
  call.prefix = {a.key_shared_prefix,
                 a.value_shared_prefix,
                 {a.actual_shared_prefix_len.begin(), a.actual_shared_prefix_len.end()}};
  if (!a.key_antiquant_scale.defined())
    share_steps(call, a.antiquant_scale, a.antiquant_offset, a.antiquant_mode);
  return call;
}

Infer incremental_version(const NpuIncreFlashAttention& a) {
  Infer call{.query = a.query,
             .key = a.key,
             .value = a.value,
             .pse_shift = a.pse_shift,
             .atten_mask = a.atten_mask,
             .block_table = a.block_table,
             .actual_seq_lengths_kv = a.actual_seq_lengths,
             .num_heads = a.num_heads,
             .num_key_value_heads = a.num_key_value_heads,
             .scale = a.scale_value,
             .input_layout = a.input_layout,
             .block_size = a.block_size,
             .steps = {a.dequant_scale1, a.quant_scale1, a.dequant_scale2, a.quant_scale2, a.quant_offset2},
             .kv_padding_size = a.kv_padding_size};
  share_steps(call, a.antiquant_scale, a.antiquant_offset, 0);
  return call;
}

Infer second_version(const auto& a) {
  return {a.query,
          a.key,
          a.value,
          a.query_rope,
          a.key_rope,
          a.pse_shift,
          a.atten_mask,
          a.block_table,
          a.learnable_sink,
          a.actual_seq_qlen,
          a.actual_seq_kvlen,
          {a.dequant_scale_key, a.dequant_offset_key, a.key_quant_mode},
          {a.dequant_scale_value, a.dequant_offset_value, a.value_quant_mode},
          a.num_query_heads,
          a.num_key_value_heads,
          a.softmax_scale,
          a.pre_tokens,
          a.next_tokens,
          a.input_layout,
          a.sparse_mode,
          a.block_size,
          a.return_softmax_lse,
          /*has_single_kernel=*/true,
          {.result_scale = a.quant_scale_out, .result_offset = a.quant_offset_out},
          {},
          {},
          {},
          a.dequant_scale_query};
}

Infer prompt_version(const NpuPromptFlashAttention& a) {
  return {.query = a.query,
          .key = a.key,
          .value = a.value,
          .pse_shift = a.pse_shift,
          .atten_mask = a.atten_mask,
          .actual_seq_lengths = {a.actual_seq_lengths.begin(), a.actual_seq_lengths.end()},
          .actual_seq_lengths_kv = {a.actual_seq_lengths_kv.begin(), a.actual_seq_lengths_kv.end()},
          .num_heads = a.num_heads,
          .num_key_value_heads = a.num_key_value_heads,
          .scale = a.scale_value,
          .pre_tokens = a.pre_tokens,
          .next_tokens = a.next_tokens,
          .input_layout = a.input_layout,
          .sparse_mode = a.sparse_mode,
          .has_single_kernel = false,
          .steps = {a.deq_scale1, a.quant_scale1, a.deq_scale2, a.quant_scale2, a.quant_offset2}};
}

constexpr const char* kFirstContract = R"(
    dequant_scale1: float32|int64|uint64, quant_scale1: float32, dequant_scale2: float32|int64|uint64,
    quant_scale2: float, quant_offset2: float, query_padding_size: int64, kv_padding_size: int64,
    query: float|int8, key: query|int8|int32, value: key, query_rope: query, key_rope: query, pse_shift: query|float16,
    key_shared_prefix: key, value_shared_prefix: key,
    atten_mask: bool|int8|uint8, block_table: int32[sequences, blocks],
    antiquant_scale: float[2, *steps], antiquant_offset: like(antiquant_scale), key_antiquant_scale: float,
    key_antiquant_offset: float, value_antiquant_scale: float, value_antiquant_offset: float,
    sparse_mode = 0|1|2|3|4, inner_precise = 0|1|2|3,
    antiquant_mode = 0|1, key_antiquant_mode = 0|1|2|3|4|5, value_antiquant_mode = 0|1|2|3|4|5)";

constexpr const char* kSecondContract = R"(
    unsupported('anypu lacks float8 queries here': quant_scale_p),
    quant_scale_out: float, quant_offset_out: float,
    unsupported('anypu lacks the packed dtypes here': query_dtype, key_dtype, value_dtype, query_rope_dtype,
                key_rope_dtype, dequant_scale_key_dtype, dequant_scale_value_dtype),
    pse_shift: query,
    atten_mask: bool|int8|uint8, block_table: int32[sequences, blocks],
    learnable_sink: float[num_query_heads], 
    dequant_scale_key: float, dequant_offset_key: float, dequant_scale_value: float,
    dequant_offset_value: float, sparse_mode = 0|1|2|3|4, inner_precise = 0|1|2|3,
    key_quant_mode = 0|1|2|3|4|5, value_quant_mode = 0|1|2|3|4|5
    when dequant_scale_query = given, dequant_scale_query: float32, query_quant_mode = 3, query: int8, key: int8, value: int8,
        query_rope: bfloat16, key_rope: bfloat16, out_dtype: bfloat16
    otherwise, query: float, key: query|int8|int32, value: key, query_rope: query, key_rope: query, out_dtype: query|int8)";

const Define<NpuFusedInferAttentionScore> kInferAttention({
    .contract = kFirstContract,
    .prepare = [](const auto& a) { return prepare_infer_attention(first_version(a)); },
    .facts = [](const auto& a) { return infer_facts(first_version(a)); },
    .compute = [](const auto& a, Results out) { compute_infer_attention(first_version(a), out); },
    .picks = [](const auto& a, const Tensor& whole) { return cached_tokens(first_version(a), whole); },
});

const Define<NpuFusedInferAttentionScoreV2> kInferAttentionV2({
    .contract = kSecondContract,
    .prepare = [](const auto& a) { return prepare_infer_attention(second_version(a)); },
    .facts = [](const auto& a) { return infer_facts(second_version(a)); },
    .compute = [](const auto& a, Results out) { compute_infer_attention(second_version(a), out); },
    .picks = [](const auto& a, const Tensor& whole) { return cached_tokens(second_version(a), whole); },
});

const Define<PrivateNpuFusedInferAttentionScoreGetMaxWorkspace> kInferWorkspace({
    .contract = kFirstContract,
    .prepare = [](const auto& a) { return prepare_workspace(first_version(a)); },
});

const Define<PrivateNpuFusedInferAttentionScoreV2GetMaxWorkspace> kInferWorkspaceV2({
    .contract = kSecondContract,
    .prepare = [](const auto& a) { return prepare_workspace(second_version(a)); },
});

const Define<PrivateNpuFusedInferAttentionScoreInferOutput> kInferOutputs({
    .contract = "value: float|int8|float8_e4m3fn",
    .prepare =
        [](const auto& a) {
          return prepare_only_outputs({.query = a.query,
                                       .value = a.value,
                                       .query_rope = a.query_rope,
                                       .block_table = a.block_table,
                                       .num_heads = a.num_heads,
                                       .num_key_value_heads = a.num_key_value_heads,
                                       .input_layout = a.input_layout,
                                       .softmax_lse_flag = a.softmax_lse_flag},
                                      a.quant_scale2.defined());
        },
});

const Define<PrivateNpuFusedInferAttentionScoreV2InferOutput> kInferOutputsV2({
    .contract = R"(unsupported('anypu lacks the packed dtypes here': query_dtype, value_dtype),
                   value: float|int8|float8_e4m3fn)",
    .prepare =
        [](const auto& a) {
          return prepare_only_outputs({.query = a.query,
                                       .value = a.value,
                                       .query_rope = a.query_rope,
                                       .block_table = a.block_table,
                                       .num_heads = a.num_query_heads,
                                       .num_key_value_heads = a.num_key_value_heads,
                                       .input_layout = a.input_layout,
                                       .softmax_lse_flag = a.return_softmax_lse},
                                      a.quant_scale_out.defined(), a.out_dtype);
        },
});

const Define<NpuPromptFlashAttention> kPromptAttention({
    .contract = R"(
        deq_scale1: float32|int64|uint64, quant_scale1: float32, deq_scale2: float32|int64|uint64,
        quant_scale2: float, quant_offset2: float,
        query: float|int8, key: query, value: query, pse_shift: query|float16, atten_mask: bool|int8|uint8,
        input_layout = 'BSH'|'BSND'|'BNSD'|'BNSD_BSND'|'NSD'|'TND', sparse_mode = 0|1|2|3|4)",
    .prepare = [](const auto& a) -> Outputs { return {prepare_infer_attention(prompt_version(a))[0]}; },
    .facts = [](const auto& a) { return infer_facts(prompt_version(a)); },
    .compute = [](const auto& a, Results out) { compute_infer_attention(prompt_version(a), out); },
});

// The wrapper drops `padding_mask`.
const Define<NpuIncreFlashAttention> kIncrementalAttention({
    .contract = R"(
        dequant_scale1: float32|int64|uint64, quant_scale1: float32, dequant_scale2: float32|int64|uint64,
        quant_scale2: float, quant_offset2: float, kv_padding_size: int64, query: float16|bfloat16|int8,
        key: query|int8, value: key, pse_shift: query|float16, atten_mask: bool|int8|uint8,
        block_table: int32[sequences, blocks], antiquant_scale: float[2, *steps], antiquant_offset: like(antiquant_scale),
        input_layout = 'BSH'|'BSND'|'BNSD', inner_precise = 0|1)",
    .prepare = [](const auto& a) -> Outputs {
      const Output result = prepare_infer_attention(incremental_version(a))[0];
      ANYPU_EXPECT(a.query.sym_size(a.input_layout.find('S')) == 1 &&
                       c10::SymIntArrayRef(result.shape) == a.query.sym_sizes(),
                   "each sequence must have one query, and the values its width");
      return {result};
    },
    .facts = [](const auto& a) { return infer_facts(incremental_version(a)); },
    .compute = [](const auto& a, Results out) { compute_infer_attention(incremental_version(a), out); },
    .picks = [](const auto& a, const Tensor& whole) { return cached_tokens(incremental_version(a), whole); },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
