// Merges the attentions of two steps round a ring, by the statistics that each step returned.

#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/training/schemas.h"

namespace anypu::vendor_ops {
namespace {

// Packed statistics are [tokens, heads] by shape, but unless told otherwise each sequence is head-major.
Tensor shares_by_token(const NpuRingAttentionUpdate& a, const Tensor& shares) {
  if (a.input_layout == "SBH") return shares.permute({2, 0, 1});
  if (a.input_softmax_layout == "TND") return shares;
  const Tensor ordered = shares.new_zeros(shares.sizes());
  for (const RowGroup& sequence :
       read_groups("actual_seq_qlen", a.actual_seq_qlen, kTotals, shares.size(0))) {
    const Tensor own = shares.narrow(0, sequence.begin, sequence.size);
    ordered.narrow(0, sequence.begin, sequence.size).copy_(own.reshape({own.size(1), sequence.size}).t());
  }
  return ordered;
}

const Define<NpuRingAttentionUpdate> kRingUpdate({
    .contract = R"(
        input_softmax_layout = ''|'SBH'|'TND', input_layout = 'SBH'|'TND'
        when input_layout = 'SBH', prev_softmax_max: float32[batch, heads, length, 8],
          prev_attn_out: float[length, batch, heads*width], actual_seq_qlen: int64,
          prev_softmax_sum: like(prev_softmax_max), cur_attn_out: like(prev_attn_out),
          cur_softmax_max: like(prev_softmax_max), cur_softmax_sum: like(prev_softmax_max), split(batch, length)
          -> like(prev_attn_out), like(prev_softmax_max), like(prev_softmax_max)
        otherwise, prev_softmax_max: float32[length, heads, 8], prev_attn_out: float[length, heads, width],
          actual_seq_qlen = given, actual_seq_qlen: int64[ends],
          prev_softmax_sum: like(prev_softmax_max), cur_attn_out: like(prev_attn_out),
          cur_softmax_max: like(prev_softmax_max), cur_softmax_sum: like(prev_softmax_max)
          -> like(prev_attn_out), like(prev_softmax_max), like(prev_softmax_max))",
    .reference = [](const auto& a) -> Tensors {
      const Tensor max = a.prev_softmax_max.maximum(a.cur_softmax_max);
      const Tensor earlier = a.prev_softmax_sum * (a.prev_softmax_max - max).exp();
      const Tensor later = a.cur_softmax_sum * (a.cur_softmax_max - max).exp();
      const Tensor sum = earlier + later;
      const auto weighted = [&](const Tensor& output, const Tensor& weight) {
        // Where neither step saw a key, both sums are 0.
        const Tensor shares = shares_by_token(a, (weight / sum.masked_fill(sum == 0, 1)).select(-1, 0));
        c10::DimVector by_heads(shares.sizes());
        by_heads.push_back(-1);
        return (as_float(output).reshape(by_heads) * shares.unsqueeze(-1)).reshape(output.sizes());
      };
      return {weighted(a.prev_attn_out, earlier) + weighted(a.cur_attn_out, later), max, sum};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
