#pragma once

#include <ATen/core/Tensor.h>

#include "vendor_ops/framework/group.h"

// Collectives inside an operator's work. They block until the other ranks have made the same call.
namespace anypu::vendor_ops::communication {

// In float32. Every rank gets the same bits. `values` may be overwritten.
at::Tensor sum_over_ranks(const Group& group, const at::Tensor& values);

// The same, but each rank gets only its own of the equal blocks of rows.
at::Tensor sum_of_own_rows(const Group& group, const at::Tensor& values);

// All ranks' rows, in the order of the ranks. Each has as many.
at::Tensor gather_rows(const Group& group, const at::Tensor& rows);

// Sends the first `sent[0]` rows to rank 0, the next to rank 1 and so on, and returns those that arrive, in
// the order of the ranks. `received` says how many each sends.
at::Tensor exchange_rows(const Group& group, const at::Tensor& rows, c10::IntArrayRef sent,
                         c10::IntArrayRef received);

// The same with one row for each rank.
at::Tensor exchange_rows(const Group& group, const at::Tensor& rows);

}  // namespace anypu::vendor_ops::communication
