// The output layer and its cross entropy, on one rank's part of a vocabulary. The program reduces the
// statistics over the ranks between the calls.

#include <ATen/ops/constant_pad_nd.h>

#include "vendor_ops/cores/codes.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

// Rounded, so that the statistics are those of the logits that the program can ask for.
Tensor vocabulary_logits(const Tensor& input, const Tensor& weight) {
  return as_float(as_float(input).mm(as_float(weight).t()).to(input.scalar_type()));
}

Tensor softmax_by_statistics(const Tensor& logits, const Tensor& max, const Tensor& sum) {
  return (as_float(logits) - max.unsqueeze(1)).exp_().div_(sum.unsqueeze(1));
}

Tensors vocabulary_statistics(const NpuFusedLinearOnlineMaxSum& a) {
  const Tensor logits = vocabulary_logits(a.input, a.weight), max = logits.amax(1);
  const Tensor is_elsewhere = (a.target < a.vocab_start_index) | (a.target >= a.vocab_end_index);
  const Tensor own = (a.target - a.vocab_start_index).masked_fill_(is_elsewhere, 0);
  expect_within("target, less vocab_start_index,", own, 0, a.weight.size(0));
  const Tensor shifted = logits - max.unsqueeze(1);
  const Tensor predicted =
      shifted.gather(1, own.to(at::kLong).unsqueeze(1)).squeeze(1).masked_fill_(is_elsewhere, 0);
  const Tensor flags = at::constant_pad_nd(is_elsewhere.to(at::kByte), {0, -own.size(0) & 7}, 1);
  return {max, shifted.exp_().sum(1), predicted, codes::pack(flags, 1), own, logits};
}

const Define<NpuFusedLinearOnlineMaxSum> kVocabularyStatistics({
    .contract = "input: float16|bfloat16[tokens, width], weight: input[words, width], target: index[tokens]",
    .prepare = [](const auto& a) -> Outputs {
      ANYPU_EXPECT(a.weight.sym_size(0) > 0, "weight must have at least one row");
      ANYPU_EXPECT(a.vocab_start_index >= 0 && a.vocab_end_index >= a.vocab_start_index,
                   "the vocabulary's part cannot be [", a.vocab_start_index, ", ", a.vocab_end_index, ")");
      const c10::SymInt tokens = a.input.sym_size(0);
      const Output statistic = Output::tensor({tokens}, at::kFloat);
      return {statistic,
              statistic,
              statistic,
              Output::tensor({(tokens + 7) / 8}, at::kByte),
              Output::like(a.target),
              a.return_logits ? Output::tensor({tokens, a.weight.sym_size(0)}, a.input.scalar_type())
                              : Output::like({})};
    },
    .reference = vocabulary_statistics,
});

const Define<NpuFusedCrossEntropyLossWithMaxSum> kVocabularyLoss({
    .contract =
        R"(logits_max: float32[tokens], sum_exp_logits: like(logits_max), predicted_logits: like(logits_max),
                   vocab_parallel_logits: float[tokens, words],
                   unsupported('the manual rules it out': label_smoothing, input, weight))",
    .prepare = [](const auto& a) -> Outputs {
      const Tensor& logits = a.vocab_parallel_logits;
      return {Output::like(a.logits_max),
              logits.defined() ? Output::tensor(logits.sym_sizes(), at::kFloat) : Output::like({})};
    },
    .reference = [](const auto& a) -> Tensors {
      const Tensor& logits = a.vocab_parallel_logits;
      return {a.sum_exp_logits.log() - a.predicted_logits,
              logits.defined() ? softmax_by_statistics(logits, a.logits_max, a.sum_exp_logits) : Tensor()};
    },
});

Tensors vocabulary_gradients(const NpuFusedLinearCrossEntropyLossWithMaxSumBackward& a) {
  expect_within("masked_target", a.masked_target, 0, a.weight.size(0));
  const Tensor flags =
      a.target_mask.scalar_type() == at::kBool ? a.target_mask : codes::unpack(a.target_mask, 1);
  const Tensor dlogits = a.softmax.defined() ? a.softmax.clone()
                                             : softmax_by_statistics(vocabulary_logits(a.input, a.weight),
                                                                     a.logits_max, a.sum_exp_logits);
  const Tensor at_target = as_float(flags.narrow(0, 0, a.grad.size(0))) - 1;
  dlogits.scatter_add_(1, a.masked_target.to(at::kLong).unsqueeze(1), at_target.unsqueeze(1))
      .mul_(a.grad.unsqueeze(1));
  return {dlogits.mm(as_float(a.weight)), dlogits.t().mm(as_float(a.input))};
}

const Define<NpuFusedLinearCrossEntropyLossWithMaxSumBackward> kVocabularyGradients({
    .contract = R"(input: float16|bfloat16[tokens, width], weight: input[words, width], grad: float32[tokens],
                   target_mask: uint8|bool[flags], masked_target: index[tokens], logits_max: like(grad),
                   sum_exp_logits: like(grad), softmax: float32[tokens, words],
                   unsupported('the kernel takes none': label_smoothing) -> like(input), like(weight))",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.softmax.defined() || (a.logits_max.defined() && a.sum_exp_logits.defined()),
                       "it needs softmax, or logits_max and sum_exp_logits");
          ANYPU_EXPECT(a.target_mask.scalar_type() == at::kBool ? sizes["flags"] == sizes["tokens"]
                                                                : sizes["flags"] * 8 >= sizes["tokens"],
                       "target_mask must have a bool or a bit for each of the ", sizes["tokens"], " tokens");
        },
    .reference = vocabulary_gradients,
});

}  // namespace
}  // namespace anypu::vendor_ops
