// Sorts tokens by expert, and back. Entry t * K + k of `sorted_indices` is the row that holds choice k of
// token t.

#include <ATen/ops/cat.h>

#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

Tensor checked_token_rows(const Call& call, const char* name) {
  Tensor rows = call.floating(name);
  ANYPU_EXPECT(call, rows.dim() == 2, name, " must have 2 dimensions, but has the shape ", rows.sym_sizes());
  ANYPU_EXPECT_SUPPORTED(call, !call.flag("padded_mode"), "padded_mode must be false");
  return rows;
}

// [tokens, choices]. Rows that `num_out_tokens` dropped all point at row `rows`.
Tensor row_of_each_choice(const Call& call, int64_t tokens, int64_t choices, int64_t rows) {
  const Tensor indices = call.tensor("sorted_indices").to(at::kLong);
  const int64_t limit = std::max(rows, indices.numel());
  const Tensor wrong = indices.masked_select((indices < 0) | (indices >= limit));
  ANYPU_EXPECT_VALUE(wrong.numel() == 0, "sorted_indices holds ", wrong[0].item<int64_t>(),
                     ", which is out of range for ", limit, " rows");
  return indices.clamp_max(rows).reshape({tokens, choices});
}

Tensor with_row_for_dropped(const Tensor& rows, const Tensor& row_of) {
  return rows.size(0) >= row_of.numel() ? rows : at::cat({rows, rows.new_zeros({1, rows.size(1)})});
}

// Each token's sum over its choices, weighted if `probs` is defined.
void combine_choices(const Call& call, const Tensor& permuted, int64_t choices, const Tensor& probs) {
  const Tensor row_of = row_of_each_choice(call, call.result(0).size(0), choices, permuted.size(0));
  const Tensor rows = with_row_for_dropped(permuted, row_of);
  const Tensor total = rows.new_zeros(call.result(0).sizes(), at::kFloat);
  for (int64_t k = 0; k < choices; ++k) {
    const Tensor chosen = as_float(rows.index_select(0, row_of.select(1, k)));
    probs.defined() ? total.addcmul_(chosen, as_float(probs.narrow(1, k, 1))) : total.add_(chosen);
  }
  call.result(0).copy_(total);
}

Values prepare_permute(const Call& call) {
  const Tensor tokens = checked_token_rows(call, "tokens");
  const Tensor indices = call.indices("indices");
  ANYPU_EXPECT(call, (indices.dim() == 1 || indices.dim() == 2) && indices.sym_size(0) == tokens.sym_size(0),
               "indices must be [tokens] or [tokens, choices] for ", tokens.sym_size(0),
               " tokens, but has the shape ", indices.sym_sizes());
  const c10::SymInt all = indices.sym_numel();
  const int64_t wanted = call.integer("num_out_tokens");
  const c10::SymInt rows = wanted > 0 ? all.min(wanted) : all + wanted;
  ANYPU_EXPECT(call, rows >= 0, "num_out_tokens is ", wanted, ", but there are only ", all, " rows to drop");
  return {allocate(tokens, {rows, tokens.sym_size(1)}), allocate(tokens, {all}, at::kInt)};
}

int64_t choices_in(const Tensor& table) {
  return table.defined() && table.dim() == 2 ? table.sym_size(1).guard_int(__FILE__, __LINE__) : 1;
}

void compute_permute(const Call& call) {
  const Tensor indices = call.tensor("indices");
  if (indices.numel() == 0) return;
  const Tensor order = indices.flatten().argsort(/*stable=*/true, 0, /*descending=*/false);
  const Tensor sources = order.narrow(0, 0, call.result(0).size(0)).floor_divide(choices_in(indices));
  call.result(0).copy_(call.tensor("tokens").index_select(0, sources));
  call.result(1).copy_(order.argsort());
}

Values permute_gradient(const Call& call, const std::vector<Tensor>& grads) {
  const Tensor indices = call.tensor("indices");
  return call.call("npu::npu_moe_token_permute_grad_v2",
                   {{"grad_permuted_tokens", grads[0]},
                    {"sorted_indices", call.result(1)},
                    {"tokens_size_0", indices.sym_size(0).guard_int(__FILE__, __LINE__)},
                    {"tokens_dtype", grads[0].scalar_type()},
                    {"num_topK", choices_in(indices)}});
}

const Define kPermute({
    .schema = "npu_moe_token_permute(Tensor tokens, Tensor indices, int? num_out_tokens=None, "
              "bool padded_mode=False) -> (Tensor, Tensor)",
    .prepare = prepare_permute,
    .compute = compute_permute,
    .gradient =
        {.towards = {"tokens"}, .keeps = {"indices"}, .keeps_results = {1}, .backward = permute_gradient},
});

Values prepare_permute_grad(const Call& call) {
  const Tensor grad = checked_token_rows(call, "grad_permuted_tokens");
  const int64_t tokens = call.integer("tokens_size_0");
  ANYPU_EXPECT(call, tokens >= 0 && call.integer("num_topK") >= 0,
               "tokens_size_0 and num_topK must not be negative");
  call.indices("sorted_indices");
  call.expect_shape("sorted_indices", {tokens * call.integer("num_topK")});
  return {allocate(grad, {tokens, grad.sym_size(1)}, call.dtype("tokens_dtype"))};
}

const Define kPermuteGrad({
    .schema = "npu_moe_token_permute_grad_v2(Tensor grad_permuted_tokens, Tensor sorted_indices, "
              "int tokens_size_0, ScalarType tokens_dtype, int num_topK, bool padded_mode=False) -> Tensor",
    .prepare = prepare_permute_grad,
    .compute =
        [](const Call& call) {
          combine_choices(call, call.tensor("grad_permuted_tokens"), call.integer("num_topK"), {});
        },
});

c10::SymInt unpermuted_tokens(const Call& call) {
  const Tensor indices = call.indices("sorted_indices");
  ANYPU_EXPECT(call, indices.dim() == 1, "sorted_indices must have 1 dimension, but has the shape ",
               indices.sym_sizes());
  if (!call.tensor("probs").defined()) return indices.sym_numel();
  const Tensor probs = call.floating("probs");
  ANYPU_EXPECT(call, probs.dim() == 2 && probs.sym_numel() == indices.sym_numel(),
               "probs must be [tokens, choices] with one entry for each of the ", indices.sym_numel(),
               " sorted_indices, but has the shape ", probs.sym_sizes());
  return probs.sym_size(0);
}

Values prepare_unpermute(const Call& call) {
  const Tensor permuted = checked_token_rows(call, "permuted_tokens");
  return {allocate(permuted, {unpermuted_tokens(call), permuted.sym_size(1)})};
}

void compute_unpermute(const Call& call) {
  const Tensor probs = call.tensor("probs");
  combine_choices(call, call.tensor("permuted_tokens"), choices_in(probs), probs);
}

Values unpermute_gradient(const Call& call, const std::vector<Tensor>& grads) {
  const Tensor permuted = call.tensor("permuted_tokens");
  return call.call("npu::npu_moe_token_unpermute_grad_v2",
                   {{"grad_unpermuted_tokens", grads[0]},
                    {"permuted_tokens_size_0", permuted.sym_size(0).guard_int(__FILE__, __LINE__)},
                    {"permuted_tokens_dtype", permuted.scalar_type()}});
}

const Define kUnpermute({
    .schema = "npu_moe_token_unpermute(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None, "
              "bool padded_mode=False, int[]? restore_shape=None) -> Tensor",
    .prepare = prepare_unpermute,
    .compute = compute_unpermute,
    .gradient = {.towards = {"permuted_tokens", "probs"},
                 .keeps = {"permuted_tokens", "sorted_indices", "probs"},
                 .backward = unpermute_gradient},
});

Values prepare_unpermute_grad(const Call& call) {
  const Tensor grad = checked_token_rows(call, "grad_unpermuted_tokens");
  call.expect_shape("grad_unpermuted_tokens", {unpermuted_tokens(call), grad.sym_size(1)});
  const Tensor d_permuted = allocate(grad, {call.integer("permuted_tokens_size_0"), grad.sym_size(1)},
                                     call.dtype("permuted_tokens_dtype"));
  const Tensor probs = call.tensor("probs");
  if (!probs.defined()) return {d_permuted, allocate(grad, {0})};
  call.expect_shape("permuted_tokens", d_permuted.sym_sizes());
  return {d_permuted, allocate(probs)};
}

void compute_unpermute_grad(const Call& call) {
  const Tensor grad = as_float(call.tensor("grad_unpermuted_tokens"));
  const Tensor probs = call.tensor("probs");
  const int64_t count = call.result(0).size(0);
  const Tensor row_of = row_of_each_choice(call, grad.size(0), choices_in(probs), count);
  const Tensor rows =
      probs.defined() ? with_row_for_dropped(call.tensor("permuted_tokens"), row_of) : Tensor();
  const Tensor d_rows = grad.new_zeros({count + 1, grad.size(1)});
  for (int64_t k = 0; k < row_of.size(1); ++k) {
    const Tensor chosen = row_of.select(1, k);
    d_rows.index_add_(0, chosen, probs.defined() ? grad * probs.narrow(1, k, 1) : grad);
    if (probs.defined()) call.result(1).select(1, k).copy_((grad * rows.index_select(0, chosen)).sum(1));
  }
  call.result(0).copy_(d_rows.narrow(0, 0, count));
}

const Define kUnpermuteGrad({
    .schema = "npu_moe_token_unpermute_grad_v2(Tensor grad_unpermuted_tokens, Tensor sorted_indices, "
              "int permuted_tokens_size_0, ScalarType permuted_tokens_dtype, Tensor? probs=None, "
              "bool padded_mode=False, int[]? restore_shape=None, Tensor? permuted_tokens=None) "
              "-> (Tensor, Tensor)",
    .prepare = prepare_unpermute_grad,
    .compute = compute_unpermute_grad,
});

}  // namespace
}  // namespace anypu::vendor_ops
