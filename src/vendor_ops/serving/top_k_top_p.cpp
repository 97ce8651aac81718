#include <algorithm>

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "vendor_ops/serving/schemas.h"

namespace anypu::vendor_ops {
namespace {

Tensors filter_logits(const NpuTopKTopP& a) {
  const int64_t words = a.logits.size(1);
  if (words == 0) return {a.logits};
  const auto [sorted, order] = as_float(a.logits).sort(/*stable=*/true, 1, /*descending=*/false);
  if (a.k.defined()) {
    const Tensor k = a.k.to(at::kLong).clamp_max(words).masked_fill_(a.k < 1, words);
    sorted.masked_fill_(sorted < sorted.gather(1, (words - k).unsqueeze(1)), -INFINITY);
  }
  if (a.p.defined()) {
    const Tensor dropped = sorted.softmax(1).cumsum(1) <= (1 - as_float(a.p)).unsqueeze(1);
    dropped.select(1, -1).zero_();
    sorted.masked_fill_(dropped, -INFINITY);
  }
  return {sorted.scatter(1, order, sorted)};
}

const Define<NpuTopKTopP> kTopKTopP({
    .contract = "logits: float[rows, words], p: logits[rows], k: int32[rows] -> like(logits)",
    .check = [](const auto& a,
                Sizes&) { ANYPU_EXPECT(a.p.defined() || a.k.defined(), "p or k is required"); },
    .reference = filter_logits,
});

// The words that pass the three filters, the likeliest first. A row that none of them sorts keeps its order,
// which decides the entry of `q` that each word meets.
struct Candidates {
  explicit Candidates(const NpuTopKTopPSample& a) {
    const Tensor logits = as_float(a.logits), k = a.top_k.unsqueeze(1), p = as_float(a.top_p).unsqueeze(1);
    const Tensor least = a.min_ps.defined() ? as_float(a.min_ps).unsqueeze(1) : p.new_zeros(p.sizes());
    const int64_t largest_k =
        std::min({(a.ks_max.value_or(1024) + 7) / 8 * 8, int64_t{1024}, logits.size(1)});
    const Tensor uses_k = (k >= 1) & (k <= largest_k), uses_p = p < 1;
    const Tensor rank = at::arange(logits.size(1), logits.options().dtype(at::kLong));
    words = at::where(uses_k | uses_p | (least >= 1),
                      std::get<1>(logits.sort(/*stable=*/true, 1, /*descending=*/true)), rank);
    dropped = uses_k & (rank >= k);
    weights = logits.gather(1, words);
    weights = a.input_is_logits.value_or(true) ? weights.masked_fill_(dropped, -INFINITY).softmax(1)
                                               : weights.masked_fill_(dropped, 0);
    dropped |= ((uses_p & (weights.cumsum(1) - weights >= p)) | (least >= 1)) & (rank > 0);
    dropped |= (least < 1) & (weights < weights.amax(1, /*keepdim=*/true) * least);
    // Those that stay move to the front.
    const Tensor order = std::get<1>(dropped.to(at::kByte).sort(/*stable=*/true, 1, /*descending=*/false));
    words = words.gather(1, order);
    dropped = dropped.gather(1, order);
    weights = weights.gather(1, order).masked_fill_(dropped, 0);
  }

  Tensor words, weights, dropped;
};

bool draws_words(const NpuTopKTopPSample& a) { return a.post_sample == "multiNomial"; }

Tensors sample_words(const NpuTopKTopPSample& a) {
  const auto [words, weights, dropped] = Candidates(a);
  Tensor chosen;
  if (draws_words(a)) {
    chosen = weights.cpu()
                 .multinomial(1, /*replacement=*/true, npu::host_generator_for(a.call.numbers))
                 .to(words.device());
  } else {
    const Tensor scores = a.q.defined() ? weights / (a.q.abs() + a.eps.value_or(1e-8)) : weights;
    chosen = scores.masked_fill(dropped, -INFINITY).argmax(1, /*keepdim=*/true);
  }
  const Tensor is_dropped = dropped.scatter(1, words, dropped);
  return {words.gather(1, chosen).squeeze(1),
          as_float(a.logits).masked_fill(is_dropped, a.input_is_logits.value_or(true) ? -INFINITY : 0)};
}

// The wrapper hands the kernel `q` whatever `post_sample` says. `top_k_guess` only tunes it.
const Define<NpuTopKTopPSample> kSampleWords({
    .contract = R"(logits: float[rows, words], top_k: int32[rows], top_p: logits[rows], min_ps: logits[rows],
                   q: float32[rows, words] -> int64[rows], float32[rows, words])",
    .check =
        [](const auto& a, Sizes&) {
          ANYPU_EXPECT(a.logits.sym_numel() > 0, "logits cannot be empty");
          ANYPU_EXPECT(a.ks_max.value_or(1) > 0, "ks_max must be positive");
        },
    .draws = draws_words,
    .reference = sample_words,
});

}  // namespace
}  // namespace anypu::vendor_ops
