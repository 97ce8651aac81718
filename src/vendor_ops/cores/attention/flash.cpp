#include "vendor_ops/cores/attention/flash.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include "base/instruction_set.h"
#include "npu/kernels/executor.h"
#include "vendor_ops/framework/dtypes.h"

namespace anypu::vendor_ops::attention {
namespace {

// Above it, some GPUs have a forward kernel and no backward.
constexpr int64_t kWidestFlashHead = 192;

// Otherwise float32 tiles are as fast as PyTorch's kernel, or faster.
bool cpu_gains_from_flash(const Tensor& query) {
  return query.scalar_type() == at::kBFloat16 && query.size(2) >= 256 && has_bfloat16_products();
}

// One call of the kernel: the whole batch, or one packed sequence.
struct FlashPart {
  Tensor queries_in(const Tensor& tensor) const {
    return tensor.narrow(2, sequence.first_query, sequence.queries);
  }
  Tensor keys_in(const Tensor& tensor) const { return tensor.narrow(2, sequence.first_key, sequence.keys); }
  Tensor statistics_in(const Softmax& softmax, const Tensor& all) const {
    return all.size(0) == 1 ? softmax.rows_of(all, sequence).unsqueeze(0) : all;
  }

  Sequence sequence;
  bool causal;
};

bool flash_takes(const Problem& problem, const FlashPart& part) {
  const Tensor query = part.queries_in(problem.query);
  const int64_t width = query.size(3);
  if (problem.value.size(3) != width || width % npu::kFlashWidthStep != 0 || width > kWidestFlashHead) {
    return false;
  }
  if (query.is_cpu()) {
    return cpu_gains_from_flash(query) && query.stride(3) == 1 && problem.key.stride(3) == 1 &&
           problem.value.stride(3) == 1;
  }
  // A GPU that prefers cuDNN has FlashAttention too.
  const at::SDPBackend choice = npu::executor().choose_attention(
      {query, part.keys_in(problem.key), part.keys_in(problem.value), std::nullopt, 0, part.causal,
       std::nullopt, problem.key.size(1) != query.size(1)});
  return choice == at::SDPBackend::flash_attention || choice == at::SDPBackend::cudnn_attention;
}

// Empty unless the kernel takes every one of them, and they cover all tokens.
std::vector<FlashPart> flash_parts(const Problem& problem) {
  for (const Tensor* extra : {&problem.key_tail, &problem.block_table, &problem.bias, &problem.mask,
                              &problem.sink, &problem.bias_by_distance, &problem.key_steps.scale}) {
    if (extra->defined()) return {};
  }
  if (problem.keep < 1 || !covers_queries(problem) || !covers_keys(problem)) return {};
  std::vector<FlashPart> parts;
  for (const Sequence& sequence : problem.sequences) {
    const bool causal = sequence.highest == 0 && sequence.queries == sequence.keys;
    const bool plain = sequence.lowest <= 1 - sequence.queries && sequence.prefix == 0 &&
                       (causal || sequence.highest >= sequence.keys - 1);
    if (!plain || sequence.queries == 0 || sequence.keys == 0) return {};
    if (sequence.batch == 0) parts.push_back({sequence, causal});
  }
  if (parts.empty() || !flash_takes(problem, parts.back())) return {};
  return parts;
}

}  // namespace

bool flash_forward(const Problem& problem, const Softmax& softmax) {
  if (problem.query.is_cpu()) return false;
  const std::vector<FlashPart> parts = flash_parts(problem);
  for (const FlashPart& part : parts) {
    const auto results = at::_scaled_dot_product_flash_attention(
        part.queries_in(problem.query), part.keys_in(problem.key), part.keys_in(problem.value),
        /*dropout_p=*/0, part.causal, /*return_debug_mask=*/false, problem.scale);
    part.queries_in(softmax.output).copy_(std::get<0>(results));
    part.statistics_in(softmax, softmax.max).copy_(std::get<1>(results).unsqueeze(3));
    part.statistics_in(softmax, softmax.sum).fill_(1);
  }
  return !parts.empty();
}

bool flash_backward(const Problem& problem, const Softmax& softmax, const Tensor& grad,
                    const Gradients& gradients) {
  const std::vector<FlashPart> parts = flash_parts(problem);
  for (const FlashPart& part : parts) {
    const auto statistic = [&](const Tensor& all) {
      return as_float(part.statistics_in(softmax, all).select(3, 0));
    };
    const auto per_query = [&](const Tensor& all) {
      const Tensor rows = part.queries_in(all).to(problem.query.scalar_type());
      return rows.is_non_overlapping_and_dense() && rows.stride(3) == 1 ? rows : rows.contiguous();
    };
    const Tensor dy = per_query(grad), output = per_query(softmax.output), q = part.queries_in(problem.query);
    const Tensor k = part.keys_in(problem.key), v = part.keys_in(problem.value);
    const Tensor logsumexp = (statistic(softmax.max) + statistic(softmax.sum).log()).contiguous();
    const Tensor no_seed = q.new_empty({2}, at::kUInt64);
    const auto [dquery, dkey, dvalue] =
        q.is_cpu()
            ? at::_scaled_dot_product_flash_attention_for_cpu_backward(
                  dy, q, k, v, output, logsumexp, /*dropout_p=*/0, part.causal, std::nullopt, problem.scale)
            : at::_scaled_dot_product_flash_attention_backward(
                  dy, q, k, v, output, logsumexp, Tensor(), Tensor(), q.size(2), k.size(2),
                  /*dropout_p=*/0, part.causal, no_seed, no_seed, problem.scale);
    part.queries_in(gradients.query).copy_(dquery);
    part.keys_in(gradients.key).copy_(dkey);
    part.keys_in(gradients.value).copy_(dvalue);
  }
  return !parts.empty();
}

}  // namespace anypu::vendor_ops::attention
