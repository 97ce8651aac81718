// Sends tokens to the ranks of their experts, and the experts' results back.
//
// A rank sends its choices in the order of their experts, and gets them back in that order. Two of dispatch's
// results are for combine alone. One holds each choice's place in that order, or -1. The other holds running
// totals of the rows that arrived, by local expert and then by sender.

#include <ATen/ops/arange.h>

#include "npu/handles.h"
#include "vendor_ops/comm/group_size.h"
#include "vendor_ops/comm/schemas.h"
#include "vendor_ops/cores/communication.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/cores/routing.h"
#include "vendor_ops/cores/row_groups.h"

namespace anypu::vendor_ops {
namespace {

enum DispatchMode : int64_t { kAsGiven = 0, kByTokens = 2, kMicroscaled = 4 };

// What all four operators know of where the experts live.
struct Exchange {
  template <typename Arguments>
  explicit Exchange(const Arguments& a)
      : group(a.call.group),
        experts(a.expert_ids),
        mask(a.x_active_mask),
        ranks(a.ep_world_size),
        rank(a.ep_rank_id),
        all_experts(a.moe_expert_num) {
    expect_group_size("ep_world_size", ranks, a.group_ep);
    ANYPU_EXPECT(rank >= 0 && rank < ranks, "ep_rank_id must be below ep_world_size, but is ", rank);
    ANYPU_EXPECT(all_experts > 0 && all_experts % ranks == 0, "moe_expert_num must be a multiple of the ",
                 ranks, " ranks, but is ", all_experts);
    ANYPU_EXPECT_SUPPORTED(a.tp_world_size == 0 || a.tp_world_size == 1, "tp_world_size must be 0 or 1");
    const c10::SymInt tokens = experts.sym_size(0), choices = experts.sym_size(1);
    ANYPU_EXPECT(tokens > 0 && choices > 0 && choices <= std::min<int64_t>(16, all_experts),
                 "expert_ids needs at least one token, and from 1 to 16 choices among the experts, but is ",
                 experts.sym_sizes());
    expect_shape("x_active_mask", mask, {{tokens}, {tokens, choices}});
    all_tokens = a.global_bs == 0 ? tokens * ranks : a.global_bs;
    ANYPU_EXPECT(all_tokens >= tokens * ranks,
                 "global_bs must be 0, or ep_world_size times the largest batch");
    capacity = all_tokens * choices.min(local_experts());
  }

  int64_t local_experts() const { return all_experts / ranks; }

  // On the stream: the values, with -1 for the choices that the mask leaves out.
  Tensor where_active(const Tensor& values) const {
    ANYPU_EXPECT_VALUE(group->engine->group().rank() == rank, "ep_rank_id is ", rank, " on rank ",
                       group->engine->group().rank(), " of the group");
    return mask.defined() ? values.masked_fill(mask.reshape({experts.size(0), -1}).logical_not(), -1)
                          : values;
  }

  // From counts of [ranks, local experts]: the rows by sender, in the order by expert.
  Tensor by_expert(const Tensor& counts) const {
    const Tensor runs = at::arange(counts.numel(), counts.options()).remainder_(local_experts());
    return routing::sort_by_expert(runs.repeat_interleave(counts.flatten()));
  }

  const Group* group;
  Tensor experts, mask;
  int64_t ranks, rank, all_experts;
  // Of all ranks, and how many rows can arrive.
  c10::SymInt all_tokens, capacity;
};

struct Dispatch {
  template <typename Arguments>
  Dispatch(const Arguments& a, std::optional<int64_t> y_dtype, bool is_second)
      : exchange(a),
        x(a.x),
        scales(a.scales),
        mode(a.quant_mode),
        tensor_ranks(a.tp_world_size),
        lists_totals(a.expert_token_nums_type == 0),
        has_weights(a.expert_scales.defined()),
        is_second(is_second) {
    ANYPU_EXPECT_SUPPORTED(mode == kAsGiven || mode == kByTokens || (is_second && mode == kMicroscaled),
                           "quant_mode ", mode,
                           " is not supported: anypu has 0 and 2, and 4 in the second version");
    if (mode == kByTokens) dtype = &codes::named("y_dtype", y_dtype, quantization::kByteDtypes);
    if (mode == kMicroscaled)
      dtype = &codes::named("y_dtype", y_dtype.value_or(1), quantization::kMicroscaledDtypes);
  }

  std::pair<Output, Output> rows_and_scales() const {
    const c10::SymInt &rows = exchange.capacity, width = x.sym_size(1);
    const bool is_half = x.element_size() == 2;
    Output row_scales = Output::tensor({rows}, at::kFloat);
    if (mode == kAsGiven) {
      if (scales.defined()) {
        ANYPU_EXPECT(!is_half && scales.dim() > 0 && scales.sym_size(0) == x.sym_size(0),
                     "with quant_mode=0, scales are those of the rows of an x that is quantized already");
        row_scales = Output::like(scales);
        row_scales.shape[0] = rows;
      }
      return {Output::tensor({rows, width}, x.scalar_type()), row_scales};
    }
    ANYPU_EXPECT_OR(kType, is_half, "to be quantized, x must be float16 or bfloat16");
    ANYPU_EXPECT(!scales.defined() || (mode == kByTokens && scales.scalar_type() == at::kFloat),
                 "scales must be float32, and go with quant_mode=2");
    expect_shape("scales", scales, {{exchange.all_experts, width}});
    if (mode == kMicroscaled) row_scales = Output::tensor({rows, (width + 63) / 64 * 2}, at::kFloat8_e8m0fnu);
    return {codes::output({rows, width}, *dtype), row_scales};
  }

  Outputs outputs() const {
    const auto [rows, row_scales] = rows_and_scales();
    const c10::SymInt choices = exchange.experts.sym_numel();
    c10::SymInt counts = exchange.all_experts;
    // Room that a card uses between servers of 8 devices.
    if (has_weights && !(is_second && npu::chip().series == "950"))
      counts += exchange.all_tokens * exchange.experts.sym_size(1) * (exchange.ranks / 8 * 2);
    return {rows,
            row_scales,
            Output::tensor({is_second ? choices.max(exchange.capacity * 128) : choices}, at::kInt),
            Output::tensor({exchange.local_experts()}, at::kLong),
            Output::tensor({counts}, at::kInt),
            Output::tensor({tensor_ranks}, at::kInt),
            Output::tensor({exchange.capacity}, at::kFloat)};
  }

  quantization::Quantized rows_for(const Tensor& choices) const {
    const auto of_tokens = [&](const Tensor& table) {
      return routing::tokens_of(codes::as_plain(table), choices, exchange.experts.size(1));
    };
    if (mode == kAsGiven) return {of_tokens(x), scales.defined() ? of_tokens(scales) : Tensor()};
    if (mode == kMicroscaled) {
      const auto [values, exponents] = quantization::Microscaling(*dtype)(of_tokens(x));
      return {values, exponents.flatten(1)};
    }
    const Tensor rows = as_float(of_tokens(x));
    return quantization::by_rows(
        scales.defined() ? rows * scales.index_select(0, exchange.experts.take(choices)) : rows, *dtype);
  }

  void compute(Results out) const {
    const Tensor experts = exchange.where_active(exchange.experts);
    expect_within("expert_ids", experts, exchange.mask.defined() ? -1 : 0, exchange.all_experts);
    const auto [choices, places, all_counts] = routing::assign_rows(experts, 0, exchange.all_experts, {});
    const Tensor sent = all_counts.view({exchange.ranks, exchange.local_experts()});
    const Tensor received = communication::exchange_rows(*exchange.group, sent);
    const Tensor order = exchange.by_expert(received);
    ANYPU_EXPECT_VALUE(order.numel() <= out[0].size(0), order.numel(), " rows arrive, but there is room for ",
                       out[0].size(0),
                       ". A token's experts must differ, and global_bs must cover the largest batch");

    for (const Tensor& result : out) codes::as_plain(result).zero_();
    const auto deliver = [&](const Tensor& rows, const Tensor& result) {
      const Tensor arrived = communication::exchange_rows(
          *exchange.group, codes::as_plain(rows), integers_in(sent.sum(1)), integers_in(received.sum(1)));
      codes::as_plain(result).narrow(0, 0, order.numel()).copy_(arrived.index_select(0, order));
    };
    const auto [rows, row_scales] = rows_for(choices);
    deliver(rows, out[0]);
    if (row_scales.defined()) deliver(row_scales, out[1]);
    out[2].narrow(0, 0, experts.numel()).fill_(-1).index_copy_(0, choices, places.to(at::kInt));
    out[3].copy_(lists_totals ? received.sum(0).cumsum(0) : received.sum(0));
    out[4].narrow(0, 0, exchange.all_experts).copy_(received.t().flatten().cumsum(0));
  }

  Exchange exchange;
  Tensor x, scales;
  int64_t mode, tensor_ranks;
  bool lists_totals, has_weights, is_second;
  const Dtype* dtype = nullptr;
};

template <typename Arguments>
void check_combine(const Arguments& a, const Tensor& places) {
  const Exchange exchange(a);
  ANYPU_EXPECT(a.expand_x.sym_size(0) >= exchange.capacity &&
                   places.sym_numel() >= a.expert_ids.sym_numel() &&
                   a.ep_send_counts.sym_numel() >= a.moe_expert_num,
               "expand_x, ep_send_counts and the list of places must be as long as dispatch made them");
  const Tensor& shared = a.shared_expert_x;
  ANYPU_EXPECT(!shared.defined() || shared.sym_numel() == a.expert_ids.sym_size(0) * a.expand_x.sym_size(1),
               "shared_expert_x must have a row for each token, but has the shape ", shared.sym_sizes());
}

template <typename Arguments>
Tensors combine_from_ranks(const Arguments& a, const Tensor& listed_places) {
  const Exchange exchange(a);
  const Tensor places =
      exchange.where_active(listed_places.narrow(0, 0, a.expert_ids.numel()).reshape_as(a.expert_ids));
  const Tensor totals = a.ep_send_counts.narrow(0, 0, a.moe_expert_num).to(at::kLong);
  read_groups("ep_send_counts", totals, kTotals, a.expand_x.size(0));
  const Tensor counts =
      totals.diff(1, 0, totals.new_zeros({1})).view({exchange.local_experts(), exchange.ranks}).t();
  const Tensor sent = counts.sum(1), received = communication::exchange_rows(*exchange.group, sent);
  const Tensor rows = communication::exchange_rows(
      *exchange.group, a.expand_x.index_select(0, exchange.by_expert(counts).argsort()), integers_in(sent),
      integers_in(received));
  expect_within("the list of places", places, -1, rows.size(0));
  const Tensor total = routing::combine_present(rows, places, a.expert_scales.masked_fill(places < 0, 0));
  return {a.shared_expert_x.defined() ? total + a.shared_expert_x.reshape_as(total) : total};
}

#define ANYPU_EXCHANGE_CONTRACT                                                                       \
  "expert_ids: int32[tokens, choices], expert_scales: float32[tokens, choices], x_active_mask: bool," \
  "expert_shard_type = 0, unsupported('anypu has no ranks for shared experts': shared_expert_rank_num),"
#define ANYPU_SECOND_VERSION_CONTRACT                                                                     \
  "unsupported('anypu has only ordinary experts on a fixed set of ranks': elastic_info, zero_expert_num," \
  "copy_expert_num, const_expert_num), unsupported('anypu predicts no times': performance_info),"
#define ANYPU_COMBINE_CONTRACT                                                                \
  "expand_x: float16|bfloat16[rows, width], ep_send_counts: int32[counts], shared_expert_x: " \
  "expand_x[+shared, width],"                                                                 \
  "unsupported('anypu does not quantize what the ranks send back': comm_quant_mode),"

const Define<NpuMoeDistributeDispatch> kDispatch({
    .contract = ANYPU_EXCHANGE_CONTRACT "x: float16|bfloat16[tokens, width], expert_token_nums_type = 1|0",
    .prepare = [](const auto& a) { return Dispatch(a, {}, false).outputs(); },
    .compute = [](const auto& a, Results out) { Dispatch(a, {}, false).compute(out); },
});

const Define<NpuMoeDistributeDispatchV2> kDispatchV2({
    .contract = ANYPU_EXCHANGE_CONTRACT ANYPU_SECOND_VERSION_CONTRACT
    "x: float16|bfloat16|int32|uint8|float8_e4m3fn|float8_e5m2[tokens, width], expert_token_nums_type = 1|0",
    .prepare = [](const auto& a) { return Dispatch(a, a.y_dtype, true).outputs(); },
    .compute = [](const auto& a, Results out) { Dispatch(a, a.y_dtype, true).compute(out); },
});

const Define<NpuMoeDistributeCombine> kCombine({
    .contract = ANYPU_EXCHANGE_CONTRACT ANYPU_COMBINE_CONTRACT
    "expand_idx: int32[places], unsupported('the manual rules it out': activation_scale, weight_scale, "
    "group_list)"
    "-> expand_x[tokens, width]",
    .check = [](const auto& a, Sizes&) { check_combine(a, a.expand_idx); },
    .reference = [](const auto& a) { return combine_from_ranks(a, a.expand_idx); },
});

const Define<NpuMoeDistributeCombineV2> kCombineV2({
    .contract = ANYPU_EXCHANGE_CONTRACT ANYPU_SECOND_VERSION_CONTRACT ANYPU_COMBINE_CONTRACT
    "assist_info_for_combine: int32[places] -> expand_x[tokens, width]",
    .check = [](const auto& a, Sizes&) { check_combine(a, a.assist_info_for_combine); },
    .reference = [](const auto& a) { return combine_from_ranks(a, a.assist_info_for_combine); },
});

}  // namespace
}  // namespace anypu::vendor_ops
