// The vendor's causal convolutions of each channel over the tokens.

#include <algorithm>

#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "vendor_ops/cores/attention/cache.h"
#include "vendor_ops/recurrent/schemas.h"

namespace anypu::vendor_ops::attention {
namespace {

// `inputs` starts with the tokens before the first result.
Tensor slide_taps(const Tensor& inputs, const Tensor& weight) {
  const int64_t length = inputs.size(0) - weight.size(0) + 1;
  Tensor sum = inputs.narrow(0, 0, length) * weight[0];
  for (int64_t tap = 1; tap < weight.size(0); ++tap) sum = sum + inputs.narrow(0, tap, length) * weight[tap];
  return sum;
}

const Define<NpuMaskedCausalConv1d> kMaskedTokenConvolution({
    .contract = "input: float16|bfloat16[tokens, batch, channels], weight: input[3, channels], mask: "
                "bool[batch, tokens] -> like(input)",
    .reference = [](const auto& a) -> Tensors {
      const Tensor sum =
          slide_taps(at::constant_pad_nd(as_float(a.input), {0, 0, 0, 0, 2, 0}), as_float(a.weight));
      return {a.mask.defined() ? sum.masked_fill(~a.mask.t().unsqueeze(2), 0) : sum};
    },
    .gradient = "npu_masked_causal_conv1d_backward(grad_output=grad[0]) -> input, weight",
});

const Define<NpuMaskedCausalConv1dBackward> kMaskedTokenConvolutionBackward({
    .contract =
        R"(input: float16|bfloat16[tokens, batch, channels], grad_output: like(input), weight: input[3, channels],
                   mask: bool[batch, tokens] -> like(input), like(weight))",
    .reference =
        [](const auto& a) {
          return derive_gradients(a.call, NpuMaskedCausalConv1d::kSchema, {"input", "weight"}, a.grad_output);
        },
});

c10::SymInt cached_sequences(const NpuFusedCausalConv1d& a) {
  return a.query_start_loc.defined() ? a.query_start_loc.sym_size(0) - 1 : a.x.sym_size(0);
}

// With prefix caching, each block of a sequence has a state of its own.
bool caches_prefixes(const NpuFusedCausalConv1d& a) {
  return a.cache_indices.defined() && a.cache_indices.dim() == 2;
}

void check_cached_convolution(const NpuFusedCausalConv1d& a, Sizes& sizes) {
  ANYPU_EXPECT(a.x.dim() == 3 || (a.x.dim() == 2 && a.query_start_loc.defined()),
               "x must be [batch, length, channels], or with query_start_loc [tokens, channels]");
  ANYPU_EXPECT(sizes["kept"] >= 2, "conv_states must keep at least 2 tokens");
  const c10::SymInt count = cached_sequences(a);
  ANYPU_EXPECT(count >= 0, "query_start_loc cannot be empty");
  for (const Tensor& values :
       {a.cache_indices, a.num_accepted_tokens, a.num_computed_tokens, a.block_idx_first_scheduled_token,
        a.block_idx_last_scheduled_token, a.initial_state_idx}) {
    ANYPU_EXPECT(!values.defined() || (values.sym_size(0) == count && values.dim() <= 2), "there are ", count,
                 " sequences, but indices or counts of shape ", values.sym_sizes());
  }
  ANYPU_EXPECT(a.num_computed_tokens.defined() || (!caches_prefixes(a) && a.conv_mode != "pangu"),
               "prefix caching and the mode 'pangu' need num_computed_tokens");
  ANYPU_EXPECT(!caches_prefixes(a) || (a.block_idx_first_scheduled_token.defined() &&
                                       a.block_idx_last_scheduled_token.defined() &&
                                       a.initial_state_idx.defined() && a.block_size.value_or(128) > 0),
               "prefix caching needs the first, the last and the initial block, and a positive block_size");
}

// One sequence of a call.
class CachedSequence {
 public:
  CachedSequence(const NpuFusedCausalConv1d& a, int64_t index) : a_(a), index_(index) {}

  bool is_padding() const {
    return a_.cache_indices.defined() && row(own(a_.initial_state_idx)) == a_.pad_slot_id.value_or(-1);
  }

  Tensor convolve(const Tensor& x) const {
    const Tensor known = at::cat({earlier_inputs(), x});
    const int64_t kept = std::min(known.size(0), a_.conv_states.size(1));
    state(own(a_.block_idx_last_scheduled_token)).slice(0, -kept).copy_(known.slice(0, -kept));
    const Tensor inputs = known.slice(0, -x.size(0) - 2);
    if (caches_prefixes(a_)) keep_ends_of_blocks(inputs);
    const Tensor y = slide_taps(as_float(inputs), a_.weight);
    // That model has no result for a token with fewer than 2 before it.
    if (a_.conv_mode == "pangu") y.slice(0, 0, std::max<int64_t>(0, 2 - own(a_.num_computed_tokens))).zero_();
    return a_.residual_connection.value_or(0) == 0 ? y : y + x;
  }

 private:
  int64_t own(const Tensor& values) const { return values.defined() ? values[index_].item<int64_t>() : 0; }

  int64_t row(int64_t block) const {
    if (!caches_prefixes(a_)) return a_.cache_indices.defined() ? own(a_.cache_indices) : index_;
    ANYPU_EXPECT_VALUE(block >= 0 && block < a_.cache_indices.size(1), "sequence ", index_, " has no block ",
                       block);
    return a_.cache_indices[index_][block].item<int64_t>();
  }

  Tensor state(int64_t block) const {
    const int64_t found = row(block);
    ANYPU_EXPECT_VALUE(found >= 0 && found < a_.conv_states.size(0), "sequence ", index_, " has the state ",
                       found, ", but there are ", a_.conv_states.size(0));
    return a_.conv_states[found];
  }

  // Up to the last token of a draft that was accepted.
  Tensor earlier_inputs() const {
    if (a_.num_computed_tokens.defined() && own(a_.num_computed_tokens) == 0)
      return a_.x.new_zeros({2, a_.x.size(-1)});
    const int64_t room = a_.conv_states.size(1);
    const int64_t count = a_.num_accepted_tokens.defined() ? own(a_.num_accepted_tokens) + 1 : room;
    ANYPU_EXPECT_VALUE(count >= 2 && count <= room, "num_accepted_tokens must be from 1 to ", room - 1,
                       ", but holds ", count - 1);
    return state(own(a_.initial_state_idx)).narrow(0, 0, count);
  }

  // The blocks before the last that this call completes.
  void keep_ends_of_blocks(const Tensor& inputs) const {
    const int64_t size = a_.block_size.value_or(128), last = own(a_.block_idx_last_scheduled_token);
    const int64_t length = inputs.size(0) - 2,
                  in_last = (own(a_.num_computed_tokens) + length - 1) % size + 1;
    for (int64_t block = own(a_.block_idx_first_scheduled_token); block < last; ++block) {
      const int64_t end = length - in_last - (last - 1 - block) * size;
      ANYPU_EXPECT_VALUE(end > 0 && end <= length, "sequence ", index_, " has no token in its block ", block);
      state(block).slice(0, -2).copy_(inputs.narrow(0, end, 2));
    }
  }

  const NpuFusedCausalConv1d& a_;
  int64_t index_;
};

void convolve_cached(const NpuFusedCausalConv1d& a, Results out) {
  const Tensor x = a.x.flatten(0, -2), y = out[0].zero_().flatten(0, -2);
  const std::vector<int64_t> starts = indices_in(a.query_start_loc);
  for (int64_t i = 0; i < cached_sequences(a); ++i) {
    const int64_t first = starts.empty() ? i * a.x.size(1) : starts[i],
                  end = starts.empty() ? first + a.x.size(1) : starts[i + 1];
    ANYPU_EXPECT_VALUE(first >= 0 && first <= end && end <= x.size(0),
                       "query_start_loc must rise within the ", x.size(0), " tokens");
    const CachedSequence sequence(a, i);
    if (first < end && !sequence.is_padding())
      y.slice(0, first, end).copy_(sequence.convolve(x.slice(0, first, end)));
  }
}

// By the manual, `bias`, `activation`, `initial_state_mode` and `run_mode` have no effect.
const Define<NpuFusedCausalConv1d> kCachedTokenConvolution({
    .contract =
        R"(x: float16|bfloat16[+tokens, channels], weight: x[3, channels], conv_states: x[rows, kept, channels],
                   query_start_loc: int32[starts], cache_indices: int32[+places], num_accepted_tokens: int32[sequences],
                   num_computed_tokens: int32[sequences], block_idx_first_scheduled_token: int32[sequences],
                   block_idx_last_scheduled_token: int32[sequences], initial_state_idx: int32[sequences] -> like(x))",
    .check = check_cached_convolution,
    .compute = convolve_cached,
    .picks =
        [](const auto& a, const Tensor& whole) {
          return whole.index_select(
              0, a.cache_indices.masked_select((a.cache_indices >= 0) & (a.cache_indices < whole.size(0))));
        },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
