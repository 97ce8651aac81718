#pragma once

#include <ATen/core/Tensor.h>

// Sends tokens to their experts' rows, and back. Choice k of token t has the number t * K + k.
namespace anypu::vendor_ops::routing {

// The choices in the order of their experts. Those of one expert keep their order.
at::Tensor sort_by_expert(const at::Tensor& experts);

// Rows arrive by sender, and `counts` is [senders, experts]. These are their places, in the order by expert.
at::Tensor order_by_expert(const at::Tensor& counts);

// The rows of the tokens that made these choices.
at::Tensor tokens_of(const at::Tensor& tokens, const at::Tensor& choices, int64_t choices_per_token);

struct Assignment {
  // The choices that get a row, and their rows.
  at::Tensor choices, rows;
  // For each expert of the range, before any is dropped.
  at::Tensor counts;
};

// Only experts in [first, end) take part. With a capacity, each expert has that many rows and drops the
// choices beyond. Without one, the rows follow one another.
Assignment assign_rows(const at::Tensor& experts, int64_t first, int64_t end,
                       std::optional<int64_t> capacity);

// In these three, `row_of` is [tokens, choices], and a row beyond the `count` that exist was dropped and
// counts as zeros. `weights` has the shape of `row_of`, or is undefined. The results are float32.

// Each token's weighted sum over its rows.
at::Tensor combine(const at::Tensor& rows, const at::Tensor& row_of, const at::Tensor& weights);

// The same where -1 marks a dropped row. The caller has checked the others.
at::Tensor combine_present(const at::Tensor& rows, const at::Tensor& row_of, const at::Tensor& weights);

struct CombineGradients {
  at::Tensor rows, weights;
};
// `rows` is needed only with weights.
CombineGradients combine_backward(const at::Tensor& grad, const at::Tensor& rows, int64_t count,
                                  const at::Tensor& row_of, const at::Tensor& weights);

}  // namespace anypu::vendor_ops::routing
