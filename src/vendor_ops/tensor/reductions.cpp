// Extremes, sorting, and the sums that undo a repetition.

#include <ATen/ops/repeat_interleave.h>

#include "vendor_ops/tensor/schemas.h"

namespace anypu::vendor_ops {
namespace {

Tensors with_int32_indices(const std::tuple<Tensor, Tensor>& found) {
  return {std::get<0>(found), std::get<1>(found).to(at::kInt)};
}

void check_reduced_dim(const Tensor& input, int64_t dim) {
  ANYPU_EXPECT(input.dim() == 0 || input.sym_size(dim) > 0, "dimension ", dim, " of input is empty");
}

const Define<NpuMaxDim> kLargestAlong({
    .check = [](const auto& a, Sizes&) { check_reduced_dim(a.input, a.dim); },
    .compose = [](const auto& a) { return with_int32_indices(a.input.max(a.dim, a.keepdim)); },
});

const Define<NpuMinDim> kSmallestAlong({
    .check = [](const auto& a, Sizes&) { check_reduced_dim(a.input, a.dim); },
    .compose = [](const auto& a) { return with_int32_indices(a.input.min(a.dim, a.keepdim)); },
});

const Define<NpuSortV2> kSortedValues({
    .contract = "input: float[*all] -> like(input)",
    .check = [](const auto& a, Sizes&) { c10::maybe_wrap_dim(a.dim, a.input.dim()); },
    .reference = [](const auto& a) -> Tensors { return {std::get<0>(a.input.sort(a.dim, a.descending))}; },
});

// Only the shape of `input` counts. `groups` is how many of its entries were repeated along the dimension.
Outputs prepare_unrepeated(const Tensor& grad, const Tensor& input, int64_t dim, const c10::SymInt& groups) {
  Output sums = Output::like(grad);
  sums.shape[c10::maybe_wrap_dim(dim, grad.dim())] = groups;
  ANYPU_EXPECT(c10::multiply_integers(sums.shape) == input.sym_numel(), "grad of shape ", grad.sym_sizes(),
               " is no repetition of input of shape ", input.sym_sizes());
  return {Output::tensor(input.sym_sizes(), grad.scalar_type())};
}

Tensor sum_repeats(const Tensor& grad, const Tensor& input, int64_t dim, const Tensor& repeats) {
  ANYPU_EXPECT_VALUE((repeats >= 0).all().item<bool>() && repeats.sum().item<int64_t>() == grad.size(dim),
                     "repeats must add up to the ", grad.size(dim), " entries of grad");
  const Tensor rows = as_float(grad).movedim(dim, 0);
  c10::DimVector shape(rows.sizes());
  shape[0] = repeats.numel();
  return rows.new_zeros(shape)
      .index_add_(0, at::repeat_interleave(repeats), rows)
      .movedim(0, dim)
      .reshape(input.sizes());
}

const Define<RepeatInterleaveBackwardInt> kUnrepeatEvenly({
    .contract = "grad: float[+all]",
    .prepare =
        [](const auto& a) {
          const c10::SymInt length = a.grad.sym_size(a.dim.value_or(-1));
          ANYPU_EXPECT(a.repeats > 0 && length % a.repeats == 0, "repeats must divide ", length, ", but is ",
                       a.repeats);
          return prepare_unrepeated(a.grad, a.input, a.dim.value_or(-1), length / a.repeats);
        },
    .splits =
        [](const RepeatInterleaveBackwardInt& a) {
          Splits splits;
          for (int64_t dim = 0; a.dim && a.grad.dim() == a.input.dim() && dim < a.grad.dim(); ++dim) {
            if (dim != c10::maybe_wrap_dim(*a.dim, a.grad.dim()))
              splits.push_back({{{"grad", dim}, {"input", dim}}, {dim}});
          }
          return splits;
        },
    .reference = [](const RepeatInterleaveBackwardInt& a) -> Tensors {
      const int64_t dim = a.dim.value_or(-1), each = a.repeats.expect_int();
      return {sum_repeats(a.grad, a.input, dim, a.grad.new_full({a.grad.size(dim) / each}, each, at::kLong))};
    },
});

// One count stands for all entries.
c10::SymInt repeated_groups(const RepeatInterleaveBackwardTensor& a) {
  if (a.repeats.sym_numel() != 1) return a.repeats.sym_numel();
  return a.dim ? a.input.sym_size(*a.dim) : a.input.sym_numel();
}

const Define<RepeatInterleaveBackwardTensor> kUnrepeat({
    .contract = "grad: float[+all], repeats: index",
    .prepare =
        [](const auto& a) {
          ANYPU_EXPECT(a.repeats.dim() <= 1, "repeats must have at most one dimension");
          return prepare_unrepeated(a.grad, a.input, a.dim.value_or(-1), repeated_groups(a));
        },
    .reference = [](const auto& a) -> Tensors {
      return {sum_repeats(a.grad, a.input, a.dim.value_or(-1),
                          a.repeats.expand({repeated_groups(a).expect_int()}))};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
