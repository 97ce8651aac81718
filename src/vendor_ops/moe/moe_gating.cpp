// Choosing experts.

#include <ATen/ops/arange.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/expert_choice.h"
#include "vendor_ops/moe/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<NpuMoeGatingTopK> kGatingTopK({
    .contract = R"(
        x: float[tokens, experts], bias: x[experts], input_ids: index[tokens], tid2eid: index[vocabulary, k],
        group_select_mode = 0|1, renorm = 0|1, norm_type = 0|1
        -> x[tokens, k], int32[tokens, k], float32[tokens, experts])",
    .check =
        [](const auto& a, Sizes&) {
          ExpertChoice(a, a.bias).check();
          ANYPU_EXPECT(a.input_ids.defined() == a.tid2eid.defined(), "input_ids and tid2eid go together");
        },
    .reference =
        [](const auto& a) {
          if (!a.tid2eid.defined()) return ExpertChoice(a, a.bias).results();
          expect_within("input_ids", a.input_ids, 0, a.tid2eid.size(0));
          const Tensor experts = a.tid2eid.index_select(0, a.input_ids).to(at::kLong);
          expect_within("tid2eid", experts, 0, a.x.size(1));
          return ExpertChoice(a, a.bias).results(experts);
        },
    .gradient = "npu_moe_gating_top_k_backward(x_norm=result[2], grad_y=grad[0], expertIdx=result[1]) -> x",
});

const Define<NpuMoeGatingTopKBackward> kGatingTopKBackward({
    .contract =
        R"(x_norm: float32[tokens, experts], grad_y: float[tokens, choices], expertIdx: int32[tokens, choices],
                   renorm = 0|1, norm_type = 1|0 -> grad_y[tokens, experts])",
    .reference = [](const auto& a) -> Tensors {
      expect_within("expertIdx", a.expertIdx, 0, a.x_norm.size(1));
      const Tensor& probabilities = a.x_norm;
      const Tensor experts = a.expertIdx.to(at::kLong), chosen = probabilities.gather(1, experts);
      Tensor grad = as_float(a.grad_y) * a.routed_scaling_factor;
      if (a.norm_type == 1 || a.renorm == 1) {
        const Tensor total = chosen.sum(1, /*keepdim=*/true) + a.eps;
        grad = (grad - (grad * chosen).sum(1, /*keepdim=*/true) / total) / total;
      }
      const Tensor all = probabilities.new_zeros(probabilities.sizes()).scatter_add_(1, experts, grad);
      return {probabilities * (a.norm_type == 1 ? all * (1 - probabilities)
                                                : all - (grad * chosen).sum(1, /*keepdim=*/true))};
    },
});

template <typename Arguments>
void check_softmax_gating(const Arguments& a, Sizes& sizes) {
  ANYPU_EXPECT(a.x.dim() <= 3, "x must have 2 or 3 dimensions, but has ", a.x.dim());
  ANYPU_EXPECT(a.k >= 0 && a.k <= 1024 && sizes["experts"] >= a.k, "k can be at most 1024 and the ",
               sizes["experts"], " experts, but is ", a.k);
}

// A finished token names the expert after the last.
template <typename Arguments>
Tensor unless_finished(const Tensor& experts, const Arguments& a) {
  return a.finished.defined() ? experts.masked_fill(a.finished.unsqueeze(-1), a.x.size(-1)) : experts;
}

const Define<NpuMoeGatingTopKSoftmax> kGatingTopKSoftmax({
    .contract = R"(x: float[+tokens, experts], finished: bool[*tokens]
                   -> x[*tokens, k], int32[*tokens, k], int32[*tokens, k])",
    .check = check_softmax_gating<NpuMoeGatingTopKSoftmax>,
    .reference = [](const auto& a) -> Tensors {
      const Tensor probabilities = as_float(a.x).softmax(-1), experts = best_of(probabilities, a.k);
      const Tensor places = at::arange(experts.numel(), experts.options());
      return {probabilities.gather(-1, experts), unless_finished(experts, a),
              places.view(experts.movedim(-1, 0).sizes()).movedim(0, -1)};
    },
});

const Define<NpuMoeGatingTopKSoftmaxV2> kGatingTopKSoftmaxV2({
    .contract = "x: float[+tokens, experts], finished: bool[*tokens], renorm = 0|1|None",
    .check = check_softmax_gating<NpuMoeGatingTopKSoftmaxV2>,
    .prepare = [](const auto& a) -> Outputs {
      Output weights = Output::like(a.x), all = Output::tensor(a.x.sym_sizes(), at::kFloat);
      weights.shape.back() = a.k;
      if (a.renorm == 1 || a.output_softmax != true) all.shape = {0};
      return {weights, Output::tensor(weights.shape, at::kInt), all};
    },
    .reference = [](const auto& a) -> Tensors {
      const Tensor scores = a.renorm == 1 ? as_float(a.x) : as_float(a.x).softmax(-1);
      const Tensor experts = best_of(scores, a.k), chosen = scores.gather(-1, experts);
      return {a.renorm == 1 ? chosen.softmax(-1) : chosen, unless_finished(experts, a), scores};
    },
});

// Zeroes the scores outside each token's best groups.
const Define<AtbPrivateNpuGroupTopk> kGroupTopK({
    .contract = "self: float16|bfloat16[tokens, experts]",
    .check =
        [](const auto& a, Sizes& sizes) {
          const c10::SymInt& experts = sizes["experts"];
          ANYPU_EXPECT(a.group_num > 0 && experts % a.group_num == 0 && experts <= 1024, "group_num ",
                       a.group_num, " must divide the ", experts,
                       " experts, of which there can be at most 1024");
          ANYPU_EXPECT(a.k > 0 && a.k <= a.group_num && experts / a.group_num >= a.n,
                       "k must be from 1 to group_num, and n at most a group's size");
        },
    .compute =
        [](const auto& a, Results) {
          const Tensor grouped = a.self.unflatten(1, {a.group_num, a.self.size(1) / a.group_num});
          grouped.masked_fill_(
              best_groups(grouped, a.k, std::max<int64_t>(a.n, 1)).logical_not_().unsqueeze(2), 0);
        },
});

// A row of the table holds how many copies an expert has, and then their numbers.
Tensor copies_of_experts(const NpuMoeUpdateExpert& a) {
  expect_within("expert_ids", a.expert_ids, 0, a.eplb_table.size(0));
  const Tensor rows = a.eplb_table.index({a.expert_ids}).to(at::kLong), counts = rows.narrow(2, 0, 1);
  expect_within("the first column of eplb_table", counts, 1, a.eplb_table.size(1));
  const Tensor choice =
      a.balance_mode == 0
          ? counts.new_full({}, a.local_rank_id)
                .floor_divide((counts + (a.world_size - 1)).floor_divide(counts))
          : at::arange(rows.size(0), rows.options()).view({rows.size(0), 1, 1}).remainder(counts);
  return rows.gather(2, choice + 1).squeeze(2);
}

const Define<NpuMoeUpdateExpert> kUpdateExpert({
    .contract = R"(expert_ids: index[tokens, choices], eplb_table: int32[experts, columns],
                   expert_scales: float[tokens, choices], pruning_threshold: float32, active_mask: bool[tokens],
                   balance_mode = 0|1 -> like(expert_ids), bool[tokens, choices])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.balance_mode == 1 || (a.local_rank_id >= 0 && a.local_rank_id < a.world_size),
                       "with balance_mode=0, local_rank_id must be from 0 and below world_size");
          ANYPU_EXPECT(sizes["columns"] >= 2, "eplb_table needs at least 2 columns");
          ANYPU_EXPECT(a.expert_scales.defined() == a.pruning_threshold.defined() &&
                           (a.expert_scales.defined() || !a.active_mask.defined()),
                       "expert_scales and pruning_threshold go together, and active_mask needs both");
          expect_shape("pruning_threshold", a.pruning_threshold, {{sizes["choices"]}, {1, sizes["choices"]}});
        },
    .compute =
        [](const auto& a, Results out) {
          out[0].copy_(copies_of_experts(a));
          out[1].fill_(true);
          if (!a.expert_scales.defined()) return;
          const Tensor scales = as_float(a.expert_scales);
          out[1].copy_(scales >= scales.sum(1, /*keepdim=*/true) * a.pruning_threshold);
          if (a.active_mask.defined()) out[1].logical_and_(a.active_mask.unsqueeze(1));
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
