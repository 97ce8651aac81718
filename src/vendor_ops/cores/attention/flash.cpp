#include "vendor_ops/cores/attention/flash.h"

#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include "npu/kernels/executor.h"
#include "vendor_ops/cores/attention/problem.h"

namespace anypu::vendor_ops::attention {
namespace {

// Above it, some GPUs have a forward kernel and no backward.
constexpr int64_t kWidestFlashHead = 192;

// Otherwise float32 tiles are as fast as PyTorch's kernel, or faster.
bool cpu_gains_from_flash(const Tensor& query) {
#ifdef __x86_64__
  return query.scalar_type() == at::kBFloat16 && query.size(2) >= 256 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// One call of the kernel: the whole batch, or one packed sequence.
struct FlashPart {
  Sequence sequence;
  bool causal;
};

class FlashProblem {
 public:
  explicit FlashProblem(const Call& call) : call_(call), shapes_(call) {}

  Tensor queries(const Tensor& tensor, const FlashPart& part) const {
    return by_heads(tensor, shapes_.layout, shapes_.heads)
        .narrow(2, part.sequence.first_query, part.sequence.queries);
  }
  Tensor keys(const Tensor& tensor, const FlashPart& part) const {
    return by_heads(tensor, shapes_.layout, shapes_.key_heads.expect_int())
        .narrow(2, part.sequence.first_key, part.sequence.keys);
  }
  // As [batch, heads, queries, copies].
  Tensor statistics(const Tensor& all, const FlashPart& part) const {
    return is_packed() ? statistics_of(call_, shapes_, all, part.sequence).unsqueeze(0) : all;
  }

  // Empty unless the kernel takes every one of them, and they cover all tokens.
  std::vector<FlashPart> parts() const {
    std::vector<FlashPart> parts;
    for (const Sequence& sequence : sequences_of(call_, shapes_)) {
      const bool causal = sequence.highest == 0 && sequence.queries == sequence.keys;
      const bool plain = sequence.lowest <= 1 - sequence.queries && sequence.prefix == 0 &&
                         (causal || sequence.highest >= sequence.keys - 1);
      if (!plain || sequence.queries == 0 || sequence.keys == 0) return {};
      if (is_packed() || parts.empty()) parts.push_back({sequence, causal});
    }
    if (parts.empty() || !takes(parts.back())) return {};
    const Sequence& last = parts.back().sequence;
    if (shapes_.queries != last.first_query + last.queries || shapes_.keys != last.first_key + last.keys)
      return {};
    return parts;
  }

 private:
  bool is_packed() const { return shapes_.layout == InputLayout::kTND; }

  bool takes(const FlashPart& part) const {
    const Tensor query = queries(call_.tensor("query"), part);
    const int64_t width = query.size(3);
    if (shapes_.value_width != width || width % kFlashWidthStep != 0 || width > kWidestFlashHead)
      return false;
    const auto is_dense = [this](const char* name) { return call_.tensor(name).stride(-1) == 1; };
    if (query.is_cpu())
      return cpu_gains_from_flash(query) && is_dense("query") && is_dense("key") && is_dense("value");
    // A GPU that prefers cuDNN has FlashAttention too.
    const at::SDPBackend choice = executor().choose_attention(
        {query, keys(call_.tensor("key"), part), keys(call_.tensor("value"), part), std::nullopt, 0,
         part.causal, std::nullopt, shapes_.key_heads != shapes_.heads});
    return choice == at::SDPBackend::flash_attention || choice == at::SDPBackend::cudnn_attention;
  }

  const Call& call_;
  const Shapes shapes_;
};

bool may_use_flash(const Call& call) {
  return call.real("keep_prob") == 1 && !call.tensor("pse").defined() && !call.tensor("sink").defined() &&
         !full_mask(call).defined();
}

}  // namespace

bool flash_forward(const Call& call) {
  if (call.tensor("query").is_cpu() || !may_use_flash(call)) return false;
  const FlashProblem problem(call);
  const std::vector<FlashPart> parts = problem.parts();
  for (const FlashPart& part : parts) {
    const auto results = at::_scaled_dot_product_flash_attention(
        problem.queries(call.tensor("query"), part), problem.keys(call.tensor("key"), part),
        problem.keys(call.tensor("value"), part), /*dropout_p=*/0, part.causal, /*return_debug_mask=*/false,
        call.real("scale"));
    problem.queries(call.result(0), part).copy_(std::get<0>(results));
    problem.statistics(call.result(1), part).copy_(std::get<1>(results).unsqueeze(3));
    problem.statistics(call.result(2), part).fill_(1);
  }
  return !parts.empty();
}

bool flash_backward(const Call& call) {
  const Tensor query = call.tensor("query");
  if (!may_use_flash(call)) return false;
  const FlashProblem problem(call);
  const std::vector<FlashPart> parts = problem.parts();
  for (const FlashPart& part : parts) {
    const auto statistic = [&](const char* name) {
      return as_float(problem.statistics(call.tensor(name).contiguous(), part).select(3, 0));
    };
    const auto per_query = [&](const char* name) {
      return problem.queries(call.tensor(name).to(query.scalar_type()).contiguous(), part);
    };
    const Tensor dy = per_query("dy"), output = per_query("attention_in"), q = problem.queries(query, part);
    const Tensor k = problem.keys(call.tensor("key"), part), v = problem.keys(call.tensor("value"), part);
    const Tensor logsumexp = (statistic("softmax_max") + statistic("softmax_sum").log()).contiguous();
    const Tensor no_seed = query.new_empty({2}, at::kUInt64);
    const double scale = call.real("scale_value");
    const auto [dquery, dkey, dvalue] =
        query.is_cpu()
            ? at::_scaled_dot_product_flash_attention_for_cpu_backward(
                  dy, q, k, v, output, logsumexp, /*dropout_p=*/0, part.causal, std::nullopt, scale)
            : at::_scaled_dot_product_flash_attention_backward(
                  dy, q, k, v, output, logsumexp, Tensor(), Tensor(), q.size(2), k.size(2), /*dropout_p=*/0,
                  part.causal, no_seed, no_seed, scale);
    problem.queries(call.result(0), part).copy_(dquery);
    problem.keys(call.result(1), part).copy_(dkey);
    problem.keys(call.result(2), part).copy_(dvalue);
  }
  return !parts.empty();
}

}  // namespace anypu::vendor_ops::attention
