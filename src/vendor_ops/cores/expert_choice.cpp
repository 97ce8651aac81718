#include "vendor_ops/cores/expert_choice.h"

#include <ATen/TensorOperators.h>

#include "vendor_ops/framework/checks.h"
#include "vendor_ops/framework/dtypes.h"

namespace anypu::vendor_ops {

at::Tensor best_of(const at::Tensor& scores, int64_t count) {
  return scores.argsort(/*stable=*/true, -1, /*descending=*/true).narrow(-1, 0, count);
}

at::Tensor best_groups(const at::Tensor& scores, int64_t kept, int64_t summed) {
  const at::Tensor merits = std::get<0>(as_float(scores).topk(summed)).sum(-1);
  return merits.new_zeros(merits.sizes(), at::kBool).scatter_(1, best_of(merits, kept), 1);
}

void ExpertChoice::check() const {
  const c10::SymInt experts = x.sym_size(1);
  ANYPU_EXPECT(experts <= 2048, "x can have at most 2048 experts, but has ", experts);
  ANYPU_EXPECT(groups > 0 && experts % groups == 0 && experts >= groups * (sums_two ? 2 : 1), "group_count ",
               groups, " must divide the ", experts, " experts",
               sums_two ? " into groups of at least 2" : "");
  ANYPU_EXPECT(kept_groups > 0 && kept_groups <= groups, "k_group must be from 1 to group_count, but is ",
               kept_groups);
  ANYPU_EXPECT(k > 0 && experts / groups * kept_groups >= k, "k must be from 1 to the ",
               experts / groups * kept_groups, " experts of the kept groups, but is ", k);
}

std::vector<at::Tensor> ExpertChoice::results(at::Tensor experts) const {
  const at::Tensor probabilities = is_sigmoid ? as_float(x).sigmoid() : as_float(x).softmax(-1);
  at::Tensor scores = bias.defined() ? probabilities + bias : probabilities;
  if (kept_groups < groups) {
    const at::Tensor grouped = scores.unflatten(1, {groups, x.size(1) / groups});
    const at::Tensor dropped = best_groups(grouped, kept_groups, sums_two ? 2 : 1).logical_not_();
    scores = grouped.masked_fill(dropped.unsqueeze(-1), -INFINITY).flatten(1);
  }
  if (!experts.defined()) experts = best_of(scores, k);
  const at::Tensor weights = probabilities.gather(1, experts);
  if (normalizes) weights.div_(weights.sum(1, /*keepdim=*/true) + epsilon);
  return {weights * factor, experts, probabilities};
}

}  // namespace anypu::vendor_ops
