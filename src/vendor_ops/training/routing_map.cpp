// Sorts tokens by a map of [tokens, experts], and back. Without padding, entry t * K + k of `sorted_indices`
// is the row of token t's k-th expert. With it, each expert has equally many rows, and the list gives their
// tokens.

#include <ATen/ops/arange.h>

#include "vendor_ops/training/schemas.h"

namespace anypu::vendor_ops {
namespace {

// Which token each row holds, and for which expert. The experts are undefined where nothing needs them.
struct MappedRows {
  Tensor tokens, experts;
};

Tensor row_numbers(const Tensor& list) { return at::arange(list.numel(), list.options().dtype(at::kLong)); }

// The chosen entries of the map, expert by expert. The kernel counts on each token having as many.
MappedRows chosen_in(const Tensor& map, int64_t rows) {
  const Tensor chosen = map.to(at::kBool);
  const int64_t choices = rows / std::max<int64_t>(1, map.size(0));
  ANYPU_EXPECT_VALUE(chosen.sum(1).eq(choices).all().item<bool>(), "each token must choose ", choices,
                     " experts in routing_map, since there are ", rows, " rows for ", map.size(0), " tokens");
  const Tensor places = chosen.t().nonzero();
  return {places.select(1, 1), places.select(1, 0)};
}

Tensor padded_experts(const Tensor& list, int64_t experts) {
  return row_numbers(list).floor_divide(std::max<int64_t>(1, list.numel() / experts));
}

// `probs` says how many experts there are, and whether they matter.
MappedRows rows_by_list(const Tensor& list, int64_t tokens, const Tensor& probs, const Tensor& map,
                        bool padded) {
  if (padded) return {list.to(at::kLong), probs.defined() ? padded_experts(list, probs.size(1)) : Tensor()};
  const Tensor rows = list.to(at::kLong);
  const auto by_row = [&](const Tensor& values) {
    return values.new_zeros(rows.sizes()).index_copy_(0, rows, values);
  };
  MappedRows mapped{by_row(row_numbers(list).floor_divide(std::max<int64_t>(1, list.numel() / tokens)))};
  if (probs.defined()) {
    const MappedRows chosen = chosen_in(map, list.numel());
    mapped.experts = by_row(chosen.experts.take(chosen.tokens.argsort(/*stable=*/true, 0, false)));
  }
  return mapped;
}

Tensor entries_for(const MappedRows& rows, const Tensor& table) {
  return table.take(rows.tokens * table.size(1) + rows.experts);
}

Tensor table_of(const MappedRows& rows, const Tensor& entries, c10::IntArrayRef shape) {
  return entries.new_zeros(shape).put_(rows.tokens * shape[1] + rows.experts, entries, /*accumulate=*/true);
}

Tensor sum_by_token(const MappedRows& rows, const Tensor& values, int64_t tokens) {
  return values.new_zeros({tokens, values.size(1)}).index_add_(0, rows.tokens, values);
}

c10::SymInt mapped_row_count(const NpuMoeTokenPermuteWithRoutingMap& a) {
  const c10::SymInt step = a.routing_map.sym_size(a.drop_and_pad ? 1 : 0);
  const c10::SymInt wanted = a.num_out_tokens ? c10::SymInt(*a.num_out_tokens) : a.tokens.sym_size(0);
  ANYPU_EXPECT(step > 0 && wanted >= 0 && wanted <= a.routing_map.sym_numel(), "num_out_tokens is ", wanted,
               ", but routing_map has ", a.routing_map.sym_numel(), " entries");
  return wanted / step * step;
}

const Define<NpuMoeTokenPermuteWithRoutingMap> kPermuteByMap({
    .contract =
        "tokens: float[count, width], routing_map: bool|int8[count, experts], probs: float[count, experts]",
    .prepare = [](const auto& a) -> Outputs {
      const c10::SymInt rows = mapped_row_count(a);
      return {Output::tensor({rows, a.tokens.sym_size(1)}, a.tokens.scalar_type()),
              a.probs.defined() ? Output::tensor({rows}, a.probs.scalar_type()) : Output::like({}),
              Output::tensor({rows}, at::kInt)};
    },
    .facts = [](const auto& a) -> Facts {
      return {{"choices", fact(a.drop_and_pad ? 0 : mapped_row_count(a) / a.tokens.size(0))}};
    },
    .reference = [](const auto& a) -> Tensors {
      const int64_t count = mapped_row_count(a).expect_int(), experts = a.routing_map.size(1);
      MappedRows rows;
      if (a.drop_and_pad) {
        const Tensor chosen_first =
            a.routing_map.t().to(at::kChar).argsort(/*stable=*/true, 1, /*descending=*/true);
        rows.tokens = chosen_first.narrow(1, 0, count / experts).flatten();
        rows.experts = padded_experts(rows.tokens, experts);
      } else {
        rows = chosen_in(a.routing_map, count);
      }
      return {a.tokens.index_select(0, rows.tokens),
              a.probs.defined() ? entries_for(rows, a.probs) : Tensor(),
              a.drop_and_pad ? rows.tokens : rows.tokens.argsort(/*stable=*/true, 0, false)};
    },
    .gradient = "grad[0], grad[1], routing_map, result[2] -> tokens, probs",
    .backward =
        [](const auto& a, const Values& results, const Values& grads) {
          // A program may use only the probabilities.
          const bool has_rows = grads[0].isTensor() && grads[0].toTensor().defined();
          const c10::IValue rows = has_rows ? grads[0] : grads[1].toTensor().unsqueeze(1);
          Values gradients = a.call.call("npu::npu_moe_token_permute_with_routing_map_grad",
                                         {{"permuted_token_out_grad", rows},
                                          {"probs_grad", grads[1]},
                                          {"sorted_indices", results[2]},
                                          {"experts_num", a.routing_map.sym_size(1)},
                                          {"tokens_num", a.routing_map.sym_size(0)}});
          if (!has_rows) gradients[0] = c10::IValue();
          return gradients;
        },
});

const Define<NpuMoeTokenPermuteWithRoutingMapGrad> kPermuteByMapGrad({
    .contract =
        R"(permuted_token_out_grad: float[rows, width], probs_grad: float[rows], sorted_indices: int32[rows],
                   routing_map: bool|int8[tokens_num, experts_num])",
    .prepare = [](const auto& a) -> Outputs {
      const Tensor& grad = a.permuted_token_out_grad;
      return {Output::tensor({a.tokens_num, grad.sym_size(1)}, grad.scalar_type()),
              a.probs_grad.defined() ? Output::tensor(a.routing_map.sym_sizes(), a.probs_grad.scalar_type())
                                     : Output::like({})};
    },
    .reference = [](const auto& a) -> Tensors {
      const Tensor& map = a.routing_map;
      const bool has_probs = a.probs_grad.defined();
      const MappedRows rows =
          rows_by_list(a.sorted_indices, map.size(0), has_probs ? map : Tensor(), map, a.drop_and_pad);
      return {sum_by_token(rows, as_float(a.permuted_token_out_grad), map.size(0)),
              has_probs ? table_of(rows, as_float(a.probs_grad), map.sizes()) : Tensor()};
    },
});

void check_restored_shape(const auto& a, const c10::SymInt& rows, const c10::SymInt& width) {
  ANYPU_EXPECT(a.restore_shape.size() == 2 && a.restore_shape[0] > 0 && a.restore_shape[1] == width,
               "restore_shape must be [tokens, ", width, "], but is ", a.restore_shape);
  ANYPU_EXPECT(a.drop_and_pad || rows % a.restore_shape[0] == 0, "there are ", rows, " rows, which ",
               a.restore_shape[0], " tokens cannot share evenly");
  if (!a.probs.defined()) return;
  ANYPU_EXPECT(a.probs.sym_size(0) == a.restore_shape[0], "probs must have a row for each of the ",
               a.restore_shape[0], " tokens, but has ", a.probs.sym_size(0));
  ANYPU_EXPECT(a.drop_and_pad || a.routing_map.defined(), "probs needs routing_map");
}

const Define<PrivateNpuMoeTokenUnpermuteWithRoutingMap> kUnpermuteByMapKernel({
    .contract =
        R"(permuted_tokens: float[rows, width], sorted_indices: int32[rows], probs: float[tokens, experts],
                   routing_map: bool|int8[tokens, experts])",
    .prepare = [](const auto& a) -> Outputs {
      const Tensor& rows = a.permuted_tokens;
      check_restored_shape(a, rows.sym_size(0), rows.sym_size(1));
      return {
          Output::tensor({a.restore_shape[0], a.restore_shape[1]}, rows.scalar_type()),
          Output::like(a.sorted_indices), Output::like(a.sorted_indices),
          a.probs.defined() ? Output::tensor({rows.sym_size(0)}, a.probs.scalar_type()) : Output::like({})};
    },
    .facts = [](const auto& a) -> Facts {
      return {{"choices", fact(a.drop_and_pad ? 0 : a.sorted_indices.size(0) / a.restore_shape[0])}};
    },
    // The second and third results list the rows token by token, and their tokens.
    .reference = [](const auto& a) -> Tensors {
      const int64_t tokens = a.restore_shape[0];
      const MappedRows rows = rows_by_list(a.sorted_indices, tokens, a.probs, a.routing_map, a.drop_and_pad);
      const Tensor order =
          a.drop_and_pad ? rows.tokens.argsort(/*stable=*/true, 0, false) : a.sorted_indices.to(at::kLong);
      Tensor values = as_float(a.permuted_tokens), weights;
      if (a.probs.defined()) {
        weights = entries_for(rows, a.probs);
        values = values * weights.unsqueeze(1);
        if (!a.drop_and_pad) weights = weights.take(order);
      }
      return {sum_by_token(rows, values, tokens), order, rows.tokens.take(order), weights};
    },
    .gradient =
        R"(npu_moe_token_unpermute_with_routing_map_grad(unpermuted_tokens_grad=grad[0], out_index=result[1],
                                                                 permuted_token_id=result[2])
                   -> permuted_tokens, probs)",
});

const Define<NpuMoeTokenUnpermuteWithRoutingMap> kUnpermuteByMap({
    .compose = [](const auto& a) -> Tensors {
      return {a.call.call("npu::_npu_moe_token_unpermute_with_routing_map", {})[0].toTensor()};
    },
});

const Define<NpuMoeTokenUnpermuteWithRoutingMapGrad> kUnpermuteByMapGrad({
    .contract =
        R"(unpermuted_tokens_grad: float[tokens, width], out_index: int32[rows], permuted_token_id: int32[rows],
                   permuted_tokens: float[rows, width], probs: float[tokens, experts],
                   routing_map: bool|int8[tokens, experts])",
    .prepare = [](const auto& a) -> Outputs {
      const Tensor& grad = a.unpermuted_tokens_grad;
      check_restored_shape(a, a.out_index.sym_size(0), grad.sym_size(1));
      ANYPU_EXPECT(!a.probs.defined() || a.permuted_tokens.defined(), "probs needs permuted_tokens");
      return {Output::tensor({a.out_index.sym_size(0), grad.sym_size(1)}, grad.scalar_type()),
              a.probs.defined() ? Output::tensor(a.probs.sym_sizes(), grad.scalar_type()) : Output::like({})};
    },
    .reference = [](const auto& a) -> Tensors {
      const Tensor list = a.drop_and_pad ? a.out_index.new_zeros(a.out_index.sizes())
                                               .index_copy_(0, a.out_index.to(at::kLong), a.permuted_token_id)
                                         : a.out_index;
      const MappedRows rows = rows_by_list(list, a.restore_shape[0], a.probs, a.routing_map, a.drop_and_pad);
      const Tensor grad = as_float(a.unpermuted_tokens_grad).index_select(0, rows.tokens);
      if (!a.probs.defined()) return {grad};
      return {grad * entries_for(rows, a.probs).unsqueeze(1),
              table_of(rows, (grad * a.permuted_tokens).sum(1), a.probs.sizes())};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
