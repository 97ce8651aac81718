// The gated delta rule. Each head keeps a matrix S of [value_width, width], and for each token
//
//   S = S * decay;  S += beta * (v - S k) k^T;  output = S q

#include <ATen/ops/softplus.h>

#include "vendor_ops/cores/attention/cache.h"
#include "vendor_ops/cores/attention/sequences.h"
#include "vendor_ops/recurrent/schemas.h"

namespace anypu::vendor_ops::attention {
namespace {

// Packed tokens in float32, with a query and a key for each head of the value.
class DeltaRule {
 public:
  // The gates are the logarithms of the decay, of a head and of each of its columns. Either may be undefined.
  DeltaRule(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& beta,
            const Tensor& gate, const Tensor& column_gate, double scale)
      : output(value.new_zeros(value.sizes(), at::kFloat)),
        query_(as_float(query).repeat_interleave(value.size(1) / query.size(1), 1).unsqueeze(3) * scale),
        key_(as_float(key).repeat_interleave(value.size(1) / key.size(1), 1).unsqueeze(3)),
        value_(as_float(value).unsqueeze(3)),
        beta_(as_float(beta).unsqueeze(2).unsqueeze(3)) {
    Tensor total = beta_.new_zeros(beta_.sizes());
    if (gate.defined()) total = total + gate.unsqueeze(2).unsqueeze(3);
    if (column_gate.defined()) total = total + column_gate.unsqueeze(2);
    decay_ = total.exp();
  }

  void advance(const Tensor& state, int64_t token) const {
    const Tensor key = key_[token];
    state.mul_(decay_[token]);
    state.addcmul_((value_[token] - state.bmm(key)).mul_(beta_[token]), key.transpose(1, 2));
    output[token].copy_(state.bmm(query_[token]).squeeze(2));
  }

  // Advances each state over the tokens of its sequence.
  void run(const Tensor& states, c10::IntArrayRef lengths) const {
    check_lengths(lengths, 0);
    for (int64_t sequence = 0, token = 0; sequence < std::ssize(lengths); ++sequence) {
      for (const int64_t end = token + lengths[sequence]; token < end; ++token)
        advance(states[sequence], token);
    }
  }

  void check_lengths(c10::IntArrayRef lengths, int64_t first) const {
    for (const int64_t length : lengths) {
      ANYPU_EXPECT_VALUE(first >= 0 && length >= 0 && first + length <= output.size(0), "the lengths ",
                         lengths, " do not fit ", output.size(0), " tokens");
      first += length;
    }
  }

  // Zero for tokens of no sequence.
  const Tensor output;

 private:
  Tensor query_, key_, value_, beta_, decay_;
};

void check_heads(const Sizes& sizes) {
  ANYPU_EXPECT(sizes["tokens"] > 0 && sizes["key_heads"] > 0 && sizes["heads"] > 0 && sizes["width"] > 0 &&
                   sizes["value_width"] > 0,
               "query, key and value cannot be empty");
  ANYPU_EXPECT(sizes["heads"] % sizes["key_heads"] == 0, "the ", sizes["heads"],
               " heads of value must be a multiple of the ", sizes["key_heads"], " of key");
}

Tensor normalized(const Tensor& vectors, bool is_wanted) {
  if (!is_wanted) return vectors;
  const Tensor x = as_float(vectors);
  return x * (x.square().sum(-1, /*keepdim=*/true) + 1e-6).rsqrt();
}

Tensor strength(const Tensor& beta, bool is_logit) { return is_logit ? as_float(beta).sigmoid() : beta; }

// Every token leaves its state in the row that `indices` gives it, since a draft of several may be accepted
// only in part. A sequence starts from the row of its last accepted token. `indices` is [tokens] or
// [sequences, places].
Tensor advance_cached(const DeltaRule& rule, const Tensor& cache, c10::IntArrayRef lengths, int64_t token,
                      const Tensor& indices, const Tensor& accepted_counts) {
  rule.check_lengths(lengths, token);
  const std::vector<int64_t> rows = indices_in(indices), accepted = indices_in(accepted_counts);
  for (int64_t sequence = 0; sequence < std::ssize(lengths); token += lengths[sequence++]) {
    if (lengths[sequence] == 0) continue;
    const int64_t first = indices.dim() == 2 ? sequence * indices.size(1) : token;
    const int64_t places =
        indices.dim() == 2 ? indices.size(1) : std::min(lengths[sequence], indices.size(0) - token);
    const auto row = [&](int64_t place) {
      ANYPU_EXPECT_VALUE(place >= 0 && place < places, "sequence ", sequence, " has ", places,
                         " states, and needs state ", place);
      ANYPU_EXPECT_VALUE(rows[first + place] >= 0 && rows[first + place] < cache.size(0),
                         "ssm_state_indices holds ", rows[first + place], ", but state has ", cache.size(0),
                         " rows");
      return cache[rows[first + place]];
    };
    const Tensor state = row(accepted.empty() ? 0 : accepted[sequence] - 1)
                             .to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    for (int64_t place = 0; place < lengths[sequence]; ++place) {
      rule.advance(state, token + place);
      row(place).copy_(state);
    }
  }
  return rule.output;
}

Tensor indexed_states(const Tensor& whole, const Tensor& indices) {
  return whole.index_select(0, indices.masked_select((indices >= 0) & (indices < whole.size(0))));
}

#define ANYPU_TOKENS                                                                                        \
  "query: bfloat16[tokens, key_heads, width], key: like(query), value: query[tokens, heads, value_width], " \
  "beta = given, beta: query|float32[tokens, heads], scale = given, actual_seq_lengths = given, "

const Define<NpuChunkGatedDeltaRule> kChunkedDeltaRule({
    .contract = ANYPU_TOKENS
    R"(initial_state = given, initial_state: query|float32[sequences, heads, value_width, width],
                actual_seq_lengths: int32[sequences], g: float32[tokens, heads] -> like(value), like(initial_state))",
    .check = [](const auto&, Sizes& sizes) { check_heads(sizes); },
    .reference = [](const auto& a) -> Tensors {
      const DeltaRule rule(a.query, a.key, a.value, a.beta, a.g, {}, *a.scale);
      const Tensor states = a.initial_state.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
      rule.run(states, indices_in(a.actual_seq_lengths));
      return {rule.output, states};
    },
});

const Define<NpuRecurrentGatedDeltaRule> kRecurrentDeltaRule({
    .contract = ANYPU_TOKENS
    R"(state: query|float32[rows, heads, value_width, width], actual_seq_lengths: int32[sequences],
                ssm_state_indices = given, ssm_state_indices: int32[tokens], num_accepted_tokens: int32[sequences],
                g: float32[tokens, heads], gk: float32[tokens, heads, width] -> like(value))",
    .check = [](const auto&, Sizes& sizes) { check_heads(sizes); },
    .reference = [](const auto& a) -> Tensors {
      const DeltaRule rule(a.query, a.key, a.value, a.beta, a.g, a.gk, *a.scale);
      return {advance_cached(rule, a.state, indices_in(a.actual_seq_lengths), 0, a.ssm_state_indices,
                             a.num_accepted_tokens)};
    },
    .picks = [](const auto& a, const Tensor& whole) { return indexed_states(whole, a.ssm_state_indices); },
});

const Define<NpuRecurrentGatedDeltaRuleFunctional> kRecurrentDeltaRuleOnCopy({
    .contract = ANYPU_TOKENS
    R"(state: query|float32[rows, heads, value_width, width], actual_seq_lengths: int32[sequences],
                ssm_state_indices = given, ssm_state_indices: int32[tokens], num_accepted_tokens: int32[sequences],
                g: float32[tokens, heads], gk: float32[tokens, heads, width] -> like(value), like(state))",
    .check = [](const auto&, Sizes& sizes) { check_heads(sizes); },
    .compute =
        [](const auto& a, Results out) {
          const DeltaRule rule(a.query, a.key, a.value, a.beta, a.g, a.gk, *a.scale);
          out[0].copy_(advance_cached(rule, out[1].copy_(a.state), indices_in(a.actual_seq_lengths), 0,
                                      a.ssm_state_indices, a.num_accepted_tokens));
        },
});

// fla_npu's. Its first length is that of the tokens to skip.
const Define<AnypuRecurrentGatedDeltaRule> kSubstituteRecurrentRule({
    .contract = ANYPU_TOKENS
    R"(state: query|float32[rows, heads, value_width, width], actual_seq_lengths: int32[lengths],
                ssm_state_indices = given, ssm_state_indices: int32[+places], num_accepted_tokens: int32[sequences],
                g: float[tokens, heads], gk: float32[tokens, heads, width], A_log: float32[heads], dt_bias: float32[heads]
                -> like(value))",
    .check =
        [](const auto& a, Sizes& sizes) {
          check_heads(sizes);
          const c10::SymInt sequences = sizes["lengths"] - 1;
          ANYPU_EXPECT(sequences >= 0 &&
                           (!a.num_accepted_tokens.defined() || sizes["sequences"] >= sequences) &&
                           (a.ssm_state_indices.dim() == 1 ||
                            (a.ssm_state_indices.dim() == 2 && a.ssm_state_indices.sym_size(0) >= sequences)),
                       "actual_seq_lengths must hold a start and the lengths, and the indices and counts "
                       "must cover those ",
                       sequences, " sequences");
          ANYPU_EXPECT(!a.use_gate_in_kernel || (a.g.defined() && a.A_log.defined()),
                       "use_gate_in_kernel needs g and A_log");
        },
    .reference = [](const auto& a) -> Tensors {
      Tensor gate = a.g;
      if (a.use_gate_in_kernel)
        gate =
            -a.A_log.exp() * at::softplus(a.dt_bias.defined() ? as_float(gate) + a.dt_bias : as_float(gate));
      const DeltaRule rule(normalized(a.query, a.use_qk_l2norm_in_kernel),
                           normalized(a.key, a.use_qk_l2norm_in_kernel), a.value,
                           strength(a.beta, a.use_beta_sigmoid_in_kernel), gate, a.gk, *a.scale);
      const std::vector<int64_t> lengths = indices_in(a.actual_seq_lengths);
      return {advance_cached(rule, a.state, c10::IntArrayRef(lengths).slice(1), lengths[0],
                             a.ssm_state_indices, a.num_accepted_tokens)};
    },
    .picks = [](const auto& a, const Tensor& whole) { return indexed_states(whole, a.ssm_state_indices); },
});

#undef ANYPU_TOKENS

// fla_npu's, with the sequence before the heads, and states of [value_width, width].
const Define<AnypuChunkGatedDeltaRule> kSubstituteChunkedRule({
    .contract =
        R"(q: float16|bfloat16[batch, tokens, key_heads, width], k: like(q), v: q[batch, tokens, heads, value_width],
                   g: float[batch, tokens, heads], beta: float[batch, tokens, heads],
                   initial_state: float[sequences, heads, value_width, width] -> like(v), like(initial_state))",
    .check =
        [](const auto& a, Sizes& sizes) {
          check_heads(sizes);
          const bool is_packed = !a.cu_seqlens.empty();
          ANYPU_EXPECT(!is_packed || (sizes["batch"] == 1 && a.cu_seqlens[0] == 0),
                       "cu_seqlens must start at 0, and needs a batch of 1");
          ANYPU_EXPECT(
              sizes["sequences"] == (is_packed ? c10::SymInt(std::ssize(a.cu_seqlens) - 1) : sizes["batch"]),
              "initial_state must have a state for each sequence, but has the shape ",
              a.initial_state.sym_sizes());
        },
    .reference = [](const auto& a) -> Tensors {
      const auto packed = [](const Tensor& batch) { return batch.flatten(0, 1); };
      const DeltaRule rule(normalized(packed(a.q), a.use_qk_l2norm_in_kernel),
                           normalized(packed(a.k), a.use_qk_l2norm_in_kernel), packed(a.v),
                           strength(packed(a.beta), a.use_beta_sigmoid_in_kernel), packed(a.g), {}, a.scale);
      const Tensor states = a.initial_state.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
      rule.run(states,
               a.cu_seqlens.empty()
                   ? std::vector(a.q.size(0), a.q.size(1))
                   : lengths_from_totals("cu_seqlens", c10::IntArrayRef(a.cu_seqlens).slice(1), a.q.size(1)));
      return {rule.output.view(a.v.sizes()), states};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
