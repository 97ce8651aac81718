// Makes square matrices doubly stochastic, by normalizing their rows and their columns in turn.

#include <algorithm>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>

#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

constexpr int64_t kSinkhornLanes = 8;

// What the gradient needs of each step, as the kernel lays it out: each of its 64 cores stores its own
// matrices, with rows padded to 8.
struct TracePart {
  int64_t first;
  // As [steps, matrices, n, n], and [rounds, matrices, n] for the sums that the steps divided by.
  Tensor values, row_sums, column_sums;
};

std::vector<TracePart> trace_parts(const Tensor& values, const Tensor& sums, int64_t matrices, int64_t n) {
  const int64_t each = (matrices + 63) / 64, steps = sums.numel() / (matrices * kSinkhornLanes);
  std::vector<TracePart> all;
  for (int64_t first = 0; first < matrices; first += each) {
    const int64_t count = std::min(each, matrices - first);
    const auto own = [&](const Tensor& flat) { return flat.view({matrices, -1}).narrow(0, first, count); };
    const Tensor pairs = own(sums).view({steps / 2, 2, -1});
    all.push_back({first, own(values).view({steps, n, count, kSinkhornLanes}).transpose(1, 2).narrow(3, 0, n),
                   pairs.select(1, 0).unflatten(1, {kSinkhornLanes, count}).transpose(1, 2).narrow(2, 0, n),
                   pairs.select(1, 1).unflatten(1, {count, kSinkhornLanes}).narrow(2, 0, n)});
  }
  return all;
}

void check_square(const char* name, const Tensor& x) {
  ANYPU_EXPECT((x.dim() == 3 || x.dim() == 4) && x.sym_numel() > 0 && x.sym_size(-1) <= kSinkhornLanes, name,
               " must have 3 or 4 dimensions, and hold matrices of up to 8 rows, but has the shape ",
               x.sym_sizes());
}

// The first step is a softmax. Even steps normalize rows.
void balance_matrices(const NpuMhcSinkhorn& a, Results out) {
  Tensors values{a.x.flatten(0, -3).softmax(2)}, sums{values[0].sum(2)};
  Tensor latest = values[0] + a.eps;
  for (int64_t step = 1; step < 2 * a.num_iters.expect_int(); ++step) {
    const int64_t dim = step % 2 == 0 ? 2 : 1;
    sums.push_back(latest.sum(dim) + a.eps);
    latest = values.emplace_back(latest / sums.back().unsqueeze(dim));
  }
  out[0].copy_(latest.view(out[0].sizes()));
  if (a.out_flag == 0) return;
  const Tensor all_values = at::stack(values), all_sums = at::stack(sums);
  for (const auto& part : trace_parts(out[1].zero_(), out[2].fill_(1), latest.size(0), latest.size(1))) {
    const auto own = [&](const Tensor& all) { return all.narrow(1, part.first, part.values.size(1)); };
    part.values.copy_(own(all_values));
    part.row_sums.copy_(own(all_sums).slice(0, 0, {}, 2));
    part.column_sums.copy_(own(all_sums).slice(0, 1, {}, 2));
  }
}

const Define<NpuMhcSinkhorn> kSinkhorn({
    .contract = "x: float32[+matrices, n, n], out_flag = 1|0",
    .prepare = [](const auto& a) -> Outputs {
      check_square("x", a.x);
      ANYPU_EXPECT(a.num_iters >= 1, "num_iters must be positive");
      const c10::SymInt n = a.x.sym_size(-1),
                        sums = a.num_iters * 2 * kSinkhornLanes *
                               c10::multiply_integers(a.x.sym_sizes().slice(0, a.x.dim() - 2));
      if (a.out_flag == 0) return {Output::like(a.x), Output::like({}), Output::like({})};
      return {Output::like(a.x), Output::tensor({sums * n}, at::kFloat), Output::tensor({sums}, at::kFloat)};
    },
    .compute = balance_matrices,
    .gradient = "npu_mhc_sinkhorn_backward(grad_y=grad[0], norm=result[1], sum=result[2]) -> x",
});

Tensors balancing_gradient(const NpuMhcSinkhornBackward& a) {
  Tensor grad = a.grad_y.flatten(0, -3);
  Tensors values, row_sums, column_sums;
  for (const auto& part : trace_parts(a.norm.contiguous(), a.sum.contiguous(), grad.size(0), grad.size(1))) {
    values.push_back(part.values);
    row_sums.push_back(part.row_sums);
    column_sums.push_back(part.column_sums);
  }
  const Tensor all = at::cat(values, 1), by_row = at::cat(row_sums, 1).unsqueeze(3),
               by_column = at::cat(column_sums, 1).unsqueeze(2);
  for (int64_t step = all.size(0) - 1; step >= 0; --step) {
    grad = grad - (grad * all[step]).sum(step % 2 == 0 ? 2 : 1, /*keepdim=*/true);
    grad = step == 0 ? grad * all[0] : grad / (step % 2 == 0 ? by_row : by_column)[step / 2];
  }
  return {grad.reshape(a.grad_y.sizes())};
}

const Define<NpuMhcSinkhornBackward> kSinkhornBackward({
    .contract = "norm = given, grad_y: float32[+matrices, n, n], sum: float32[16*matrices*rounds], norm: "
                "float32[16*matrices*rounds*n] -> like(grad_y)",
    .check =
        [](const auto& a, Sizes& sizes) {
          check_square("grad_y", a.grad_y);
          ANYPU_EXPECT(sizes["rounds"] > 0, "norm and sum cannot be empty");
        },
    .reference = balancing_gradient,
});

}  // namespace
}  // namespace anypu::vendor_ops
