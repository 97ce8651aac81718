// Sends tokens to the ranks of their experts, and the experts' results back.
//
// A rank sends its choices in the order of their experts, and gets them back in that order. Two of dispatch's
// results are for combine alone. One holds each choice's place in that order, or -1. The other holds running
// totals of the rows that arrived, by local expert and then by sender.
//
// The first ranks may hold shared experts, which take every token, as if it had one more choice for each.

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "npu/handles.h"
#include "vendor_ops/comm/group_size.h"
#include "vendor_ops/comm/schemas.h"
#include "vendor_ops/comm/travelling_rows.h"
#include "vendor_ops/cores/communication.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/routing.h"
#include "vendor_ops/cores/row_groups.h"

namespace anypu::vendor_ops {
namespace {

// What all these operators know of where the experts live.
struct Exchange {
  template <typename Arguments>
  explicit Exchange(const Arguments& a)
      : group(a.call.group),
        experts(a.expert_ids),
        mask(a.x_active_mask),
        ranks(a.ep_world_size),
        rank(a.ep_rank_id),
        all_experts(a.moe_expert_num),
        shared_ranks(a.shared_expert_rank_num),
        shared_experts(shared_ranks == 0 ? 0 : a.shared_expert_num) {
    if constexpr (requires { a.zero_expert_num; }) {
      ANYPU_EXPECT(a.zero_expert_num >= 0 && a.copy_expert_num >= 0 && a.const_expert_num >= 0,
                   "the numbers of experts cannot be negative");
      special_experts = a.zero_expert_num + a.copy_expert_num + a.const_expert_num;
    }
    expect_group_size("ep_world_size", ranks, a.group_ep);
    ANYPU_EXPECT(rank >= 0 && rank < ranks, "ep_rank_id must be below ep_world_size, but is ", rank);
    ANYPU_EXPECT(
        shared_ranks == 0 || (shared_ranks > 0 && shared_ranks < ranks && shared_experts > 0 &&
                              shared_ranks % shared_experts == 0),
        "shared_expert_rank_num must be a multiple of shared_expert_num below ep_world_size, but is ",
        shared_ranks);
    ANYPU_EXPECT(all_experts > 0 && all_experts % (ranks - shared_ranks) == 0,
                 "moe_expert_num must be a multiple of the ", ranks - shared_ranks, " ranks, but is ",
                 all_experts);
    ANYPU_EXPECT_SUPPORTED(a.tp_world_size == 0 || a.tp_world_size == 1, "tp_world_size must be 0 or 1");
    const c10::SymInt tokens = experts.sym_size(0), choices = experts.sym_size(1);
    ANYPU_EXPECT(tokens > 0 && choices > 0 && choices <= std::min<int64_t>(16, all_experts + special_experts),
                 "expert_ids needs at least one token, and from 1 to 16 choices among the experts, but is ",
                 experts.sym_sizes());
    expect_shape("x_active_mask", mask, {{tokens}, {tokens, choices}});
    all_tokens = a.global_bs == 0 ? tokens * ranks : a.global_bs;
    ANYPU_EXPECT(all_tokens >= tokens * ranks,
                 "global_bs must be 0, or ep_world_size times the largest batch");
    capacity = rank < shared_ranks ? all_tokens / ranks * ((ranks - 1) / copies_of_shared() + 1)
                                   : all_tokens * choices.min(local_experts());
  }

  int64_t experts_of_a_rank() const { return all_experts / (ranks - shared_ranks); }
  int64_t local_experts() const { return rank < shared_ranks ? 1 : experts_of_a_rank(); }
  int64_t copies_of_shared() const { return shared_ranks / shared_experts; }

  // On the stream: the values, with -1 for the choices that the mask leaves out.
  Tensor where_active(const Tensor& values) const {
    ANYPU_EXPECT_VALUE(group->engine->group().rank() == rank, "ep_rank_id is ", rank, " on rank ",
                       group->engine->group().rank(), " of the group");
    return mask.defined() ? values.masked_fill(mask.reshape({experts.size(0), -1}).logical_not(), -1)
                          : values;
  }

  // [tokens, shared experts + choices]. Each rank has experts_of_a_rank() slots, and -1 goes nowhere.
  Tensor slots() const {
    const Tensor chosen = where_active(experts);
    expect_within("expert_ids", chosen, mask.defined() ? -1 : 0, all_experts + special_experts);
    Tensor routed = (chosen + shared_ranks * experts_of_a_rank())
                        .masked_fill_((chosen < 0) | (chosen >= all_experts), -1);
    if (shared_experts == 0) return routed;
    const Tensor owners =
        at::arange(rank % copies_of_shared(), shared_ranks, copies_of_shared(), chosen.options());
    return at::cat({(owners * experts_of_a_rank()).where((chosen >= 0).any(1, /*keepdim=*/true), -1), routed},
                   1);
  }

  const Group* group;
  Tensor experts, mask;
  int64_t ranks, rank, all_experts, shared_ranks, shared_experts;
  // Those that combine computes by itself, whose numbers follow the others'.
  int64_t special_experts = 0;
  // Of all ranks, and how many rows can arrive.
  c10::SymInt all_tokens, capacity;
};

struct Dispatch {
  template <typename Arguments>
  Dispatch(const Arguments& a, std::optional<int64_t> y_dtype, bool is_second)
      : exchange(a),
        x(a.x),
        scaling(a.quant_mode, y_dtype, a.scales),
        tensor_ranks(a.tp_world_size),
        lists_totals(a.expert_token_nums_type == 0),
        has_weights(a.expert_scales.defined()),
        is_second(is_second) {}

  Outputs outputs() const {
    const auto [rows, row_scales] =
        scaling.outputs(x, exchange.capacity, exchange.shared_experts + exchange.all_experts);
    const c10::SymInt choices = exchange.experts.sym_numel();
    c10::SymInt counts = exchange.ranks * exchange.local_experts();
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
    // The shared experts' scales come first.
    const Tensor shared =
        at::arange(exchange.shared_experts, exchange.experts.options()).expand({x.size(0), -1});
    const Tensor experts = at::cat({shared, exchange.experts + exchange.shared_experts}, 1);
    return scaling(x, choices.floor_divide(experts.size(1)), experts.take(choices));
  }

  void compute(Results out) const {
    const Tensor slots = exchange.slots();
    const auto [choices, places, all_counts] =
        routing::assign_rows(slots, 0, exchange.ranks * exchange.experts_of_a_rank(), {});
    const Tensor sent = all_counts.view({exchange.ranks, exchange.experts_of_a_rank()});
    const Tensor received =
        communication::exchange_rows(*exchange.group, sent).narrow(1, 0, exchange.local_experts());
    const Tensor order = routing::order_by_expert(received);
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
    const Tensor all_places =
        places.new_full({slots.numel()}, -1).index_copy_(0, choices, places).view_as(slots);
    out[2]
        .narrow(0, 0, exchange.experts.numel())
        .copy_(all_places.slice(1, exchange.shared_experts).flatten());
    out[3].copy_(lists_totals ? received.sum(0).cumsum(0) : received.sum(0));
    out[4].narrow(0, 0, received.numel()).copy_(received.t().flatten().cumsum(0));
  }

  Exchange exchange;
  Tensor x;
  DispatchScaling scaling;
  int64_t tensor_ranks;
  bool lists_totals, has_weights, is_second;
};

template <typename Arguments>
void check_combine(const Arguments& a, const Tensor& places) {
  const Exchange exchange(a);
  ANYPU_EXPECT(a.expand_x.sym_size(0) >= exchange.capacity &&
                   places.sym_numel() >= a.expert_ids.sym_numel() &&
                   a.ep_send_counts.sym_numel() >= exchange.ranks * exchange.local_experts(),
               "expand_x, ep_send_counts and the list of places must be as long as dispatch made them");
  const Tensor& shared = a.shared_expert_x;
  ANYPU_EXPECT(!shared.defined() || shared.sym_numel() == a.expert_ids.sym_size(0) * a.expand_x.sym_size(1),
               "shared_expert_x must have a row for each token, but has the shape ", shared.sym_sizes());
  if constexpr (requires { a.ori_x; }) {
    ANYPU_EXPECT(a.ori_x.defined() || a.copy_expert_num + a.const_expert_num == 0,
                 "copy and constant experts need ori_x");
    ANYPU_EXPECT(a.const_expert_num == 0 || (a.const_expert_alpha_1.defined() &&
                                             a.const_expert_alpha_2.defined() && a.const_expert_v.defined()),
                 "constant experts need both alphas and const_expert_v");
    const c10::SymDimVector each{a.const_expert_num, a.expand_x.sym_size(1)};
    if (a.const_expert_num == 0) return;
    expect_shape("const_expert_alpha_1", a.const_expert_alpha_1, {each, {each[0]}});
    expect_shape("const_expert_alpha_2", a.const_expert_alpha_2, {each, {each[0]}});
    expect_shape("const_expert_v", a.const_expert_v, {each});
  }
}

// After the zero experts come those that copy the token, and then those that mix it with a constant.
template <typename Arguments>
void add_special_experts(const Tensor& total, const Tensor& experts, const Arguments& a) {
  const int64_t first_copy = a.moe_expert_num + a.zero_expert_num,
                first_constant = first_copy + a.copy_expert_num;
  const auto weight_of = [&](const Tensor& is_chosen) {
    return a.expert_scales.masked_fill(is_chosen.logical_not(), 0).sum(1, /*keepdim=*/true);
  };
  if (a.copy_expert_num > 0)
    total.add_(weight_of((experts >= first_copy) & (experts < first_constant)) * a.ori_x);
  for (int64_t i = 0; i < a.const_expert_num; ++i) {
    const Tensor mixed = as_float(a.ori_x) * a.const_expert_alpha_1[i] +
                         as_float(a.const_expert_v[i]) * a.const_expert_alpha_2[i];
    total.add_(weight_of(experts == first_constant + i) * mixed);
  }
}

template <typename Arguments>
Tensors combine_from_ranks(const Arguments& a, const Tensor& listed_places) {
  const Exchange exchange(a);
  const Tensor places =
      exchange.where_active(listed_places.narrow(0, 0, a.expert_ids.numel()).reshape_as(a.expert_ids));
  const Tensor totals =
      a.ep_send_counts.narrow(0, 0, exchange.ranks * exchange.local_experts()).to(at::kLong);
  read_groups("ep_send_counts", totals, kTotals, a.expand_x.size(0));
  const Tensor counts =
      totals.diff(1, 0, totals.new_zeros({1})).view({exchange.local_experts(), exchange.ranks}).t();
  const Tensor sent = counts.sum(1), received = communication::exchange_rows(*exchange.group, sent);
  const Tensor rows = communication::exchange_rows(
      *exchange.group,
      as_sent_back(a.expand_x.index_select(0, routing::order_by_expert(counts).argsort()), a.comm_quant_mode),
      integers_in(sent), integers_in(received));
  expect_within("the list of places", places, -1, rows.size(0));
  const Tensor total = routing::combine_present(rows, places, a.expert_scales.masked_fill(places < 0, 0));
  if (exchange.shared_experts > 0) {
    // Each has sent back a row for every active token, before all other rows.
    const Tensor tokens = (exchange.slots().select(1, 0) >= 0).nonzero().squeeze(1);
    const Tensor shared = as_float(rows.slice(0, 0, exchange.shared_experts * tokens.numel()));
    total.index_add_(0, tokens.repeat({exchange.shared_experts}), shared);
  }
  if constexpr (requires { a.ori_x; }) add_special_experts(total, exchange.where_active(a.expert_ids), a);
  return {a.shared_expert_x.defined() ? total + a.shared_expert_x.reshape_as(total) : total};
}

#define ANYPU_EXCHANGE_CONTRACT                                                                       \
  "expert_ids: int32[tokens, choices], expert_scales: float32[tokens, choices], x_active_mask: bool," \
  "expert_shard_type = 0, "
#define ANYPU_FIXED_RANKS_CONTRACT "unsupported('anypu has a fixed set of ranks': elastic_info),"
#define ANYPU_SECOND_VERSION_CONTRACT \
  ANYPU_FIXED_RANKS_CONTRACT "unsupported('anypu predicts no times': performance_info),"
#define ANYPU_SPECIAL_EXPERTS_CONTRACT                                                               \
  "ori_x: expand_x[tokens, width], const_expert_alpha_1: expand_x, const_expert_alpha_2: expand_x, " \
  "const_expert_v: expand_x,"
#define ANYPU_COMBINE_CONTRACT                                                                \
  "expand_x: float16|bfloat16[rows, width], ep_send_counts: int32[counts], shared_expert_x: " \
  "expand_x[+shared, width],"

const Define<NpuMoeDistributeDispatch> kDispatch({
    .contract = ANYPU_EXCHANGE_CONTRACT
    "x: float16|bfloat16[tokens, width], expert_token_nums_type = 1|0, quant_mode = 0|2",
    .prepare = [](const auto& a) { return Dispatch(a, {}, false).outputs(); },
    .compute = [](const auto& a, Results out) { Dispatch(a, {}, false).compute(out); },
});

const Define<NpuMoeDistributeDispatchV2> kDispatchV2({
    .contract = ANYPU_EXCHANGE_CONTRACT ANYPU_SECOND_VERSION_CONTRACT
    "x: float16|bfloat16|int32|uint8|float8_e4m3fn|float8_e5m2[tokens, width], expert_token_nums_type = 1|0,"
    "quant_mode = 0|1|2|3|4|5",
    .prepare = [](const auto& a) { return Dispatch(a, a.y_dtype, true).outputs(); },
    .compute = [](const auto& a, Results out) { Dispatch(a, a.y_dtype, true).compute(out); },
});

const Define<NpuMoeDistributeCombine> kCombine({
    .contract = ANYPU_EXCHANGE_CONTRACT ANYPU_COMBINE_CONTRACT
    "expand_idx: int32[places], unsupported('the manual rules it out': activation_scale, weight_scale, "
    "group_list), comm_quant_mode = 0|2"
    "-> expand_x[tokens, width]",
    .check = [](const auto& a, Sizes&) { check_combine(a, a.expand_idx); },
    .reference = [](const auto& a) { return combine_from_ranks(a, a.expand_idx); },
});

const Define<NpuMoeDistributeCombineV2> kCombineV2({
    .contract = ANYPU_EXCHANGE_CONTRACT ANYPU_SECOND_VERSION_CONTRACT
        ANYPU_COMBINE_CONTRACT ANYPU_SPECIAL_EXPERTS_CONTRACT
    "assist_info_for_combine: int32[places], comm_quant_mode = 0|2|3|4 -> expand_x[tokens, width]",
    .check = [](const auto& a, Sizes&) { check_combine(a, a.assist_info_for_combine); },
    .reference = [](const auto& a) { return combine_from_ranks(a, a.assist_info_for_combine); },
});

const Define<NpuMoeDistributeCombineAddRmsNorm> kCombineAddRmsNorm({
    .contract = ANYPU_EXCHANGE_CONTRACT ANYPU_FIXED_RANKS_CONTRACT
        ANYPU_COMBINE_CONTRACT ANYPU_SPECIAL_EXPERTS_CONTRACT
    "expand_idx: int32[places], residual_x: expand_x[tokens, 1, width], gamma: expand_x[width],"
    "unsupported('the manual rules it out': activation_scale, weight_scale, group_list, comm_quant_mode)"
    "-> like(residual_x), float32[tokens, 1, 1], like(residual_x)",
    .check = [](const auto& a, Sizes&) { check_combine(a, a.expand_idx); },
    .reference = [](const auto& a) -> Tensors {
      const Tensor sum = combine_from_ranks(a, a.expand_idx)[0].unsqueeze(1) + a.residual_x;
      const Tensor rstd = ((sum * sum).mean(-1, /*keepdim=*/true) + a.norm_eps).rsqrt_();
      return {sum * rstd * a.gamma, rstd, sum};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
