// Choosing experts, sending tokens to their rows, and summing the rows.

#include <ATen/ops/arange.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/expert_choice.h"
#include "vendor_ops/cores/routing.h"
#include "vendor_ops/cores/token_expansion.h"
#include "vendor_ops/moe/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<NpuMoeGatingTopK> kGatingTopK({
    .contract = R"(
        x: float[tokens, experts], bias: x[experts], group_select_mode = 0|1, renorm = 0|1, norm_type = 0|1,
        unsupported('anypu lacks the choice by a table': input_ids, tid2eid)
        -> x[tokens, k], int32[tokens, k], float32[tokens, experts])",
    .check = [](const auto& a, Sizes&) { ExpertChoice(a, a.bias).check(); },
    .reference = [](const auto& a) { return ExpertChoice(a, a.bias).results(); },
});

const Define<NpuMoeGatingTopKSoftmax> kGatingTopKSoftmax({
    .contract = R"(x: float[+tokens, experts], finished: bool[*tokens]
                   -> x[*tokens, k], int32[*tokens, k], int32[*tokens, k])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.x.dim() <= 3, "x must have 2 or 3 dimensions, but has ", a.x.dim());
          ANYPU_EXPECT(a.k <= 1024 && sizes["experts"] >= a.k, "k can be at most 1024 and the ",
                       sizes["experts"], " experts, but is ", a.k);
        },
    .reference = [](const auto& a) -> Tensors {
      const Tensor probabilities = as_float(a.x).softmax(-1), experts = best_of(probabilities, a.k);
      const Tensor places = at::arange(experts.numel(), experts.options());
      return {probabilities.gather(-1, experts),
              a.finished.defined() ? experts.masked_fill(a.finished.unsqueeze(-1), a.x.size(-1)) : experts,
              places.view(experts.movedim(-1, 0).sizes()).movedim(0, -1)};
    },
});

const Define<NpuMoeInitRouting> kInitRouting({
    .contract = R"(x: float[tokens, width], row_idx: int32[tokens, choices], expert_idx: like(row_idx)
                   -> x[active*choices, width], int32[tokens*choices], int32[tokens*choices])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.active_num >= 0, "active_num must not be negative, but is ", a.active_num);
          sizes.set("active", sizes["tokens"].min(a.active_num));
        },
    .reference = [](const auto& a) -> Tensors {
      expect_within("row_idx", a.row_idx, 0, a.row_idx.numel());
      const int64_t tokens = a.x.size(0), kept = std::min(tokens, a.active_num) * a.row_idx.size(1);
      const Tensor order = routing::sort_by_expert(a.expert_idx), rows = a.row_idx.take(order).to(at::kLong);
      return {a.x.index_select(0, rows.narrow(0, 0, kept).remainder(std::max<int64_t>(tokens, 1))),
              rows.new_zeros(rows.sizes()).index_copy_(0, rows, at::arange(rows.numel(), rows.options())),
              a.expert_idx.take(order)};
    },
});

const Define<NpuMoeInitRoutingV2> kInitRoutingV2({
    .contract = TokenExpansion::kContract,
    .prepare = [](const auto& a) { return TokenExpansion(a, a.x_dtype).outputs(); },
    .compute = [](const auto& a, Results out) { TokenExpansion(a, a.x_dtype).compute(out); },
});

const Define<NpuMoeComputeExpertTokens> kComputeExpertTokens({
    .contract = "sorted_expert_for_source_row: int32[rows] -> int32[num_expert]",
    .check = [](const auto& a, Sizes&) { ANYPU_EXPECT(a.num_expert > 0, "num_expert must be positive"); },
    .reference = [](const auto& a) -> Tensors {
      return {routing::assign_rows(a.sorted_expert_for_source_row, 0, a.num_expert, {}).counts.cumsum(0)};
    },
});

c10::SymInt choices_of(const NpuMoeFinalizeRouting& a) {
  return a.scales.defined() ? a.scales.sym_size(1) : std::max<int64_t>(a.k.value_or(1), 1);
}

Outputs prepare_finalize(const NpuMoeFinalizeRouting& a) {
  const bool is_padded = a.drop_pad_mode.value_or(0) % 2 == 1;
  const c10::SymInt choices = choices_of(a), width = a.expanded_permuted_rows.sym_size(-1);
  ANYPU_EXPECT(a.expanded_permuted_rows.dim() == (is_padded ? 3 : 2),
               "expanded_permuted_rows must have 3 dimensions with drop_pad_mode 1 or 3, and otherwise 2");
  ANYPU_EXPECT(choices > 0, "scales must have a column for at least one choice");
  ANYPU_EXPECT(!a.bias.defined() || a.export_for_source_row.defined(), "bias needs export_for_source_row");
  const c10::SymInt tokens =
      a.scales.defined() ? a.scales.sym_size(0) : a.expanded_src_to_dst_row.sym_size(0) / choices;
  expect_shape("expanded_src_to_dst_row", a.expanded_src_to_dst_row, {{tokens * choices}});
  expect_shape("export_for_source_row", a.export_for_source_row, {{tokens, choices}});
  expect_shape("skip1", a.skip1, {{tokens, width}});
  expect_shape("skip2", a.skip2, {{tokens, width}});
  return {Output::tensor({tokens, width}, a.expanded_permuted_rows.scalar_type())};
}

void finalize(const NpuMoeFinalizeRouting& a, Results out) {
  const int64_t tokens = out[0].size(0), choices = choices_of(a).expect_int();
  const Tensor rows = a.expanded_permuted_rows.flatten(0, -2), listed = a.expanded_src_to_dst_row;
  expect_within("expanded_src_to_dst_row", listed, -1, rows.size(0));
  const Tensor row_of = a.drop_pad_mode.value_or(0) < 2 ? listed.reshape({choices, tokens}).t()
                                                        : listed.reshape({tokens, choices});
  const Tensor total = routing::combine_present(rows, row_of, a.scales);
  if (a.bias.defined()) {
    expect_within("export_for_source_row", a.export_for_source_row, 0, a.bias.size(0));
    total.add_(routing::combine_present(a.bias, a.export_for_source_row, a.scales));
  }
  if (a.skip1.defined()) total.add_(a.skip1);
  if (a.skip2.defined()) total.add_(a.skip2);
  out[0].copy_(total);
}

const Define<NpuMoeFinalizeRouting> kFinalizeRouting({
    .contract = R"(
        expanded_permuted_rows: float[+rows, width], skip1: expanded_permuted_rows, skip2: expanded_permuted_rows,
        bias: expanded_permuted_rows[experts, width], scales: float[tokens, choices],
        expanded_src_to_dst_row: int32[places], export_for_source_row: int32, drop_pad_mode = 0|1|2|3|None)",
    .prepare = prepare_finalize,
    .compute = finalize,
});

}  // namespace
}  // namespace anypu::vendor_ops
