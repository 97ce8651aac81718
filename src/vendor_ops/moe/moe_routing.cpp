// Sending tokens to their experts' rows, and summing the rows.

#include <ATen/ops/arange.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/routing.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/cores/token_expansion.h"
#include "vendor_ops/moe/schemas.h"

namespace anypu::vendor_ops {
namespace {

// Writes the two integer results, and returns `row_idx` in the order of the experts.
Tensor sort_given_rows(const NpuMoeInitRouting& a, Results out) {
  expect_within("row_idx", a.row_idx, 0, a.row_idx.numel());
  const Tensor order = routing::sort_by_expert(a.expert_idx);
  Tensor rows = a.row_idx.take(order).to(at::kLong);
  out[1].zero_().index_copy_(0, rows, at::arange(rows.numel(), out[1].options()));
  out[2].copy_(a.expert_idx.take(order));
  return rows;
}

const Define<NpuMoeInitRouting> kInitRouting({
    .contract = R"(x: float[tokens, width], row_idx: int32[tokens, choices], expert_idx: like(row_idx)
                   -> x[active*choices, width], int32[tokens*choices], int32[tokens*choices])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.active_num >= 0, "active_num must not be negative, but is ", a.active_num);
          sizes.set("active", sizes["tokens"].min(a.active_num));
        },
    .compute =
        [](const auto& a, Results out) {
          const Tensor rows = sort_given_rows(a, out).narrow(0, 0, out[0].size(0));
          out[0].copy_(a.x.index_select(0, rows.remainder(std::max<int64_t>(a.x.size(0), 1))));
        },
    .indices = [](const auto& a, Results out) { sort_given_rows(a, out); },
});

const Define<NpuMoeInitRoutingV2> kInitRoutingV2({
    .contract = TokenExpansion::kContract,
    .prepare = [](const auto& a) { return TokenExpansion(a, a.x_dtype).outputs(); },
    .compute = [](const auto& a, Results out) { TokenExpansion(a, a.x_dtype).compute(out); },
    .indices = [](const auto& a, Results out) { TokenExpansion(a, a.x_dtype).write_indices(out); },
});

// The older operator counts in int32, and returns nothing for what a call does not ask for.
TokenExpansion expansion_of(const NpuMoeInitRoutingQuant& a) {
  struct {
    Tensor x, expert_idx, scale, offset;
    int64_t active_num, drop_pad_mode, expert_capacity, expert_num, quant_mode, expert_tokens_num_type;
    bool expert_tokens_num_flag;
    int64_t row_idx_type = 0;
    std::vector<int64_t> active_expert_range;
  } renamed{a.x,
            a.expert_idx,
            a.scale,
            a.offset,
            a.active_num,
            a.drop_pad_mode,
            a.expert_capacity,
            a.expert_num,
            a.quant_mode,
            a.drop_pad_mode == 0 && a.expert_tokens_num_mode == 1 ? kTotals : kSizes,
            a.drop_pad_mode == 0 ? a.expert_tokens_num_mode > 0 : a.expert_tokens_before_capacity_flag};
  return TokenExpansion(renamed);
}

Tensors as_newer_results(const NpuMoeInitRoutingQuant& a, Results out) {
  const TokenExpansion expansion = expansion_of(a);
  const auto or_scratch = [&](const Tensor& result, int64_t length) {
    return result.defined() ? result : a.x.new_empty({length}, at::kFloat);
  };
  return {out[0], out[1], or_scratch(out[expansion.capacity ? 3 : 2], expansion.counted),
          or_scratch(out[4], out[0].flatten(0, -2).size(0))};
}

const Define<NpuMoeInitRoutingQuant> kInitRoutingQuant({
    .contract =
        R"(x: float[tokens, width], expert_idx: int32[tokens, choices], scale: float32, offset: float32,
                   drop_pad_mode = 0|1, expert_tokens_num_mode = 0|1|2, quant_mode = 1|0)",
    .prepare = [](const auto& a) -> Outputs {
      const TokenExpansion expansion = expansion_of(a);
      const Outputs all = expansion.outputs();
      const Output none = Output::known(Tensor());
      const Output counts = expansion.must_count ? Output::tensor({a.expert_num}, at::kInt) : none;
      return {all[0], all[1], expansion.capacity ? none : counts, expansion.capacity ? counts : none,
              a.quant_mode == 1 ? all[3] : none};
    },
    .compute = [](const auto& a, Results out) { expansion_of(a).compute(as_newer_results(a, out)); },
    .indices = [](const auto& a, Results out) { expansion_of(a).write_indices(as_newer_results(a, out)); },
});

// Writes the two integer results, and returns the order.
Tensor order_received_rows(const NpuMoeReRouting& a, Results out) {
  const Tensor counts = a.expert_token_num_per_rank.to(at::kLong);
  const int64_t rows = rows_in(read_groups("expert_token_num_per_rank", counts, kSizes, a.tokens.size(0)));
  Tensor order = routing::order_by_expert(counts);
  out[2].zero_().narrow(0, 0, rows).copy_(a.idx_type == 0 ? order : order.argsort());
  out[3].copy_(counts.sum(0));
  return order;
}

// From the order by sender, in which all_to_all delivers tokens, to that by expert.
const Define<NpuMoeReRouting> kReRouting({
    .contract = R"(tokens: any[rows, width], expert_token_num_per_rank: index[ranks, experts],
                   per_token_scales: float32|uint8|float8_e8m0fnu[rows, *blocks], expert_token_num_type = 1,
                   idx_type = 0|1, tokens_dtype: hifloat8|float4_e2m1fn_x2|float4_e1m2fn_x2)",
    .prepare = [](const auto& a) -> Outputs {
      const c10::SymInt rows = a.tokens.sym_size(0);
      const Tensor& counts = a.expert_token_num_per_rank;
      ANYPU_EXPECT_OR(kType, a.tokens.element_size() <= (a.tokens_dtype ? 1 : 2),
                      "tokens must be of half precision or of bytes, and of bytes with tokens_dtype");
      return {Output::tensor(a.tokens.sym_sizes(), a.tokens_dtype ? at::kByte : a.tokens.scalar_type()),
              a.per_token_scales.defined() ? Output::like(a.per_token_scales)
                                           : Output::tensor({rows}, at::kFloat),
              Output::tensor({rows}, at::kInt), Output::tensor({counts.sym_size(1)}, counts.scalar_type())};
    },
    .compute =
        [](const auto& a, Results out) {
          const Tensor order = order_received_rows(a, out);
          const auto move = [&](const Tensor& from, const Tensor& to) {
            const Tensor plain = codes::as_plain(to).zero_();
            if (from.defined())
              plain.narrow(0, 0, order.size(0)).copy_(codes::as_plain(from).index_select(0, order));
          };
          move(a.tokens, out[0]);
          move(a.per_token_scales, out[1]);
        },
    .indices = [](const auto& a, Results out) { order_received_rows(a, out); },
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
