// fla_npu's causal convolution of each channel, which keeps each sequence's last inputs in a cache.

#include <algorithm>

#include <ATen/ops/cat.h>
#include <ATen/ops/silu.h>

#include "vendor_ops/cores/attention/cache.h"
#include "vendor_ops/recurrent/schemas.h"

namespace anypu::vendor_ops::attention {
namespace {

using Convolution = AnypuCausalConv1d;

// Without starts, each row of x is a sequence.
c10::SymInt sequences_in(const Convolution& a) {
  return a.query_start_loc.defined() ? a.query_start_loc.sym_size(0) - 1 : a.x.sym_size(0);
}

void check_convolution(const Convolution& a, Sizes& sizes) {
  ANYPU_EXPECT(a.x.dim() == 2 || (a.x.dim() == 3 && !a.query_start_loc.defined()),
               "x must be [tokens, channels], or without query_start_loc [batch, length, channels], but is ",
               a.x.sym_sizes());
  ANYPU_EXPECT(sizes["channels"] % 16 == 0, "the channels must be a multiple of 16, but are ",
               sizes["channels"]);
  ANYPU_EXPECT(sizes["taps"] >= 2 && sizes["taps"] <= 4 && sizes["kept"] >= sizes["taps"] - 1,
               "weight must have 2 to 4 rows and the states room for all but one, but they are ",
               a.weight.sym_sizes(), " and ", a.conv_states.sym_sizes());
  ANYPU_EXPECT(sequences_in(a) >= 0, "query_start_loc cannot be empty");
  for (const Tensor& values : {a.cache_indices, a.has_initial_state, a.num_accepted_tokens}) {
    ANYPU_EXPECT(!values.defined() || values.sym_size(0) == sequences_in(a), "there are ", sequences_in(a),
                 " sequences, but ", values.sym_size(0), " indices, flags or counts for them");
  }
}

// `state` holds the inputs before these from `offset` on. A draft leaves all that any part of it may need
// next.
Tensor convolve(const Convolution& a, const Tensor& x, const Tensor& state, bool continues, int64_t offset) {
  const int64_t length = x.size(0), history = a.weight.size(0) - 1;
  const Tensor inputs = as_float(
      at::cat({continues ? state.narrow(0, offset, history) : x.new_zeros({history, x.size(1)}), x}));
  const bool keeps_draft = a.num_accepted_tokens.defined() && history - 1 + length <= state.size(0);
  const Tensor kept = inputs.slice(0, keeps_draft ? 1 : length);
  state.narrow(0, 0, kept.size(0)).copy_(kept);
  Tensor sum = a.bias.defined() ? inputs.new_zeros(x.sizes()) + a.bias : inputs.new_zeros(x.sizes());
  for (int64_t tap = 0; tap <= history; ++tap) sum.addcmul_(inputs.narrow(0, tap, length), a.weight[tap]);
  return a.silu ? at::silu(sum) : sum;
}

void compute_convolution(const Convolution& a, Results /*out*/) {
  const std::vector<int64_t> starts = indices_in(a.query_start_loc), rows = indices_in(a.cache_indices);
  const std::vector<int64_t> continues = indices_in(a.has_initial_state),
                             accepted = indices_in(a.num_accepted_tokens);
  const int64_t spare = a.conv_states.size(1) - (a.weight.size(0) - 1);
  for (int64_t i = 0; i < sequences_in(a); ++i) {
    const int64_t row = rows.empty() ? i : rows[i];
    if ((!rows.empty() && std::ranges::count(a.skipped, row) > 0) ||
        (!starts.empty() && starts[i] == starts[i + 1]))
      continue;
    ANYPU_EXPECT_VALUE(
        starts.empty() || (starts[i] >= 0 && starts[i] < starts[i + 1] && starts[i + 1] <= a.x.size(0)),
        "query_start_loc must rise within the ", a.x.size(0), " tokens, but is ", c10::IntArrayRef(starts));
    ANYPU_EXPECT_VALUE(row >= 0 && row < a.conv_states.size(0), "sequence ", i, " has the state ", row,
                       ", but there are ", a.conv_states.size(0));
    const auto own = [&](const Tensor& all) {
      if (!starts.empty()) return all.slice(0, starts[i], starts[i + 1]);
      return all.dim() == 3 ? all[i] : all.narrow(0, i, 1);
    };
    own(a.out).copy_(convolve(a, own(a.x), a.conv_states[row],
                              continues.empty() ? a.continues : continues[i] != 0,
                              accepted.empty() ? 0 : std::clamp<int64_t>(accepted[i] - 1, 0, spare)));
  }
}

const Define<Convolution> kCausalConvolution({
    .contract = R"(x: float16|bfloat16[+tokens, channels], weight: x[taps, channels], bias: x[channels],
                   conv_states: x[rows, kept, channels], query_start_loc: index[starts], cache_indices: index[indices],
                   has_initial_state: bool|int32|int64[flags], num_accepted_tokens: index[counts], out: like(x))",
    .check = check_convolution,
    .compute = compute_convolution,
    .picks =
        [](const auto& a, const Tensor& whole) {
          Tensor is_used = (a.cache_indices >= 0) & (a.cache_indices < whole.size(0));
          for (const int64_t row : a.skipped) is_used = is_used & (a.cache_indices != row);
          return whole.index_select(0, a.cache_indices.masked_select(is_used));
        },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
