#include "vendor_ops/cores/routing.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "vendor_ops/framework/checks.h"
#include "vendor_ops/framework/dtypes.h"

namespace anypu::vendor_ops::routing {
namespace {

using at::Tensor;

// Dropped rows all point at row `count`.
Tensor checked_rows(const Tensor& row_of, int64_t count) {
  const Tensor indices = row_of.to(at::kLong);
  const int64_t limit = std::max(count, indices.numel());
  const Tensor wrong = indices.masked_select((indices < 0) | (indices >= limit));
  ANYPU_EXPECT_VALUE(wrong.numel() == 0, "the list of rows holds ", wrong[0].item<int64_t>(),
                     ", which is out of range for ", limit, " rows");
  return indices.clamp_max(count);
}

Tensor with_row_for_dropped(const Tensor& rows, const Tensor& row_of) {
  return rows.size(0) >= row_of.numel() ? rows : at::cat({rows, rows.new_zeros({1, rows.size(1)})});
}

}  // namespace

Tensor sort_by_expert(const Tensor& experts) {
  return experts.flatten().argsort(/*stable=*/true, 0, /*descending=*/false);
}

Tensor order_by_expert(const Tensor& counts) {
  const Tensor runs = at::arange(counts.size(1), counts.options()).repeat({counts.size(0)});
  return sort_by_expert(runs.repeat_interleave(counts.flatten()));
}

Tensor tokens_of(const Tensor& tokens, const Tensor& choices, int64_t choices_per_token) {
  return tokens.index_select(0, choices.floor_divide(std::max<int64_t>(1, choices_per_token)));
}

Assignment assign_rows(const Tensor& experts, int64_t first, int64_t end, std::optional<int64_t> capacity) {
  const int64_t range = end - first;
  const Tensor shifted = experts.flatten().to(at::kLong) - first;
  // Inactive choices sort last.
  const Tensor keys = shifted.masked_fill((shifted < 0) | (shifted >= range), range);
  const Tensor counts = keys.bincount({}, range + 1).narrow(0, 0, range);
  const int64_t active = counts.sum().item<int64_t>();
  const Tensor order = sort_by_expert(keys).narrow(0, 0, active);
  const Tensor rows = at::arange(active, order.options());
  if (!capacity) return {order, rows, counts};

  const Tensor sorted = keys.take(order);
  const Tensor places = rows - (counts.cumsum(0) - counts).take(sorted);
  const Tensor fits = places < *capacity;
  return {order.masked_select(fits), ((sorted + first) * *capacity + places).masked_select(fits), counts};
}

Tensor combine(const Tensor& rows, const Tensor& row_of, const Tensor& weights) {
  const Tensor places = checked_rows(row_of, rows.size(0));
  const Tensor all = with_row_for_dropped(rows, places);
  Tensor total = rows.new_zeros({places.size(0), rows.size(1)}, at::kFloat);
  for (int64_t k = 0; k < places.size(1); ++k) {
    const Tensor chosen = as_float(all.index_select(0, places.select(1, k)));
    weights.defined() ? total.addcmul_(chosen, as_float(weights.narrow(1, k, 1))) : total.add_(chosen);
  }
  return total;
}

Tensor combine_present(const Tensor& rows, const Tensor& row_of, const Tensor& weights) {
  return combine(at::cat({rows.new_zeros({1, rows.size(1)}), rows}), row_of + 1, weights);
}

CombineGradients combine_backward(const Tensor& grad, const Tensor& rows, int64_t count, const Tensor& row_of,
                                  const Tensor& weights) {
  const Tensor wide = as_float(grad);
  const Tensor places = checked_rows(row_of, count);
  const bool weighted = weights.defined();
  const Tensor all = weighted ? with_row_for_dropped(rows, places) : Tensor();
  const Tensor d_rows = wide.new_zeros({count + 1, wide.size(1)});
  const Tensor d_weights = wide.new_empty(weighted ? places.sizes() : c10::IntArrayRef{0});
  for (int64_t k = 0; k < places.size(1); ++k) {
    const Tensor chosen = places.select(1, k);
    d_rows.index_add_(0, chosen, weighted ? wide * weights.narrow(1, k, 1) : wide);
    if (weighted) d_weights.select(1, k).copy_((wide * all.index_select(0, chosen)).sum(1));
  }
  return {d_rows.narrow(0, 0, count), d_weights};
}

}  // namespace anypu::vendor_ops::routing
