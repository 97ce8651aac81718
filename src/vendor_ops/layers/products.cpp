#include <algorithm>

#include <ATen/ExpandUtils.h>

#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<AtbPrivateNpuMatmulAddFp32> kMatmulAdd({
    .contract = "x: float16|bfloat16[inner, rows], weight: x[inner, columns], C: float32[rows, columns]",
    .compute = [](const auto& a, Results) { a.C.addmm_(as_float(a.x).t(), as_float(a.weight)); },
});

// Whether a permutation that may be absent is `other`, and not `usual`.
bool is_other_order(const char* name, c10::IntArrayRef given, c10::IntArrayRef usual,
                    c10::IntArrayRef other) {
  ANYPU_EXPECT(given.empty() || given == usual || given == other, name, " must be ", usual,
               usual == other ? "" : c10::str(" or ", other), ", but is ", given);
  return given == other;
}

// Both as [batch, rows, columns].
std::pair<Tensor, Tensor> batched_factors(const NpuTransposeBatchmatmul& a) {
  is_other_order("perm_y", a.perm_y, {1, 0, 2}, {1, 0, 2});
  return {is_other_order("perm_x1", a.perm_x1, {0, 1, 2}, {1, 0, 2}) ? a.input.transpose(0, 1) : a.input,
          is_other_order("perm_x2", a.perm_x2, {0, 1, 2}, {0, 2, 1}) ? a.weight.transpose(1, 2) : a.weight};
}

Outputs prepare_transposed_product(const NpuTransposeBatchmatmul& a) {
  const auto [left, right] = batched_factors(a);
  const c10::SymInt batch = left.sym_size(0), rows = left.sym_size(1), columns = right.sym_size(2);
  ANYPU_EXPECT(right.sym_size(0) == batch && right.sym_size(1) == left.sym_size(2), "once permuted, input ",
               left.sym_sizes(), " cannot be multiplied by weight ", right.sym_sizes());
  ANYPU_EXPECT(left.sym_numel() > 0 && right.sym_numel() > 0, "input and weight cannot be empty");
  const int64_t parts = a.batch_split_factor.value_or(1);
  ANYPU_EXPECT(parts > 0 && batch % parts == 0, "batch_split_factor must divide the batch of ", batch,
               ", but is ", parts);
  if (parts == 1) return {Output::tensor({rows, batch, columns}, a.input.scalar_type())};
  return {Output::tensor({parts, rows, batch / parts * columns}, a.input.scalar_type())};
}

const Define<NpuTransposeBatchmatmul> kTransposedProduct({
    .contract =
        R"(unsupported('the kernel takes none': bias), unsupported('anypu lacks the int8 result': scale),
                   input: float[a, b, c], weight: input[d, e, f])",
    .prepare = prepare_transposed_product,
    .facts = [](const auto& a) -> Facts {
      const Tensor right = batched_factors(a).second;
      return {{"inner", fact(right.size(1))},
              {"columns", fact(right.size(2))},
              {"turns_input", fact(!a.perm_x1.empty() && a.perm_x1[0] == 1)},
              {"turns_weight", fact(!a.perm_x2.empty() && a.perm_x2[1] == 2)},
              {"parts", fact(a.batch_split_factor.value_or(1))}};
    },
    .reference = [](const auto& a) -> Tensors {
      const auto [left, right] = batched_factors(a);
      const Tensor product = as_float(left).bmm(as_float(right)).transpose(0, 1);
      const int64_t parts = a.batch_split_factor.value_or(1);
      return {parts == 1 ? product : product.reshape({product.size(0), parts, -1}).transpose(0, 1)};
    },
});

const Define<NpuLinear> kLinearOfMatrices({
    .contract = "input: float[rows, inner], weight: float[columns, inner], bias: float[*addend]",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(!a.bias.defined() ||
                           at::is_expandable_to(a.bias.sym_sizes(), {sizes["rows"], sizes["columns"]}),
                       "bias of shape ", a.bias.sym_sizes(), " does not broadcast to the result");
        },
    .compose = [](const auto& a) -> Tensors {
      const Tensor weight = a.weight.to(a.input.scalar_type()).t();
      return {a.bias.defined() ? a.bias.to(a.input.scalar_type()).addmm(a.input, weight)
                               : a.input.mm(weight)};
    },
});

void check_broadcast_product(const NpuBmmV2& a, Sizes& /*sizes*/) {
  const c10::SymIntArrayRef left = a.input.sym_sizes(), right = a.mat2.sym_sizes();
  bool fits = left.back() == right[right.size() == 1 ? 0 : right.size() - 2];
  for (size_t back = 3; back <= std::min(left.size(), right.size()); ++back) {
    const c10::SymInt &one = left[left.size() - back], &other = right[right.size() - back];
    fits &= one == other || one == 1 || other == 1;
  }
  ANYPU_EXPECT(fits, "input ", left, " cannot be multiplied by mat2 ", right);
}

// A gradient passes its operand's shape as `output_sizes`, and gets the sum over what was broadcast.
const Define<NpuBmmV2> kBroadcastProduct({
    .contract = "input: float|int32[+left], mat2: input[+right]",
    .check = check_broadcast_product,
    .compose = [](const NpuBmmV2& a) -> Tensors {
      const Tensor product = a.input.matmul(a.mat2);
      if (a.output_sizes.empty()) return {product};
      if (product.sym_numel() == c10::multiply_integers(a.output_sizes))
        return {product.reshape(a.output_sizes)};
      ANYPU_EXPECT(at::is_expandable_to(c10::fromIntArrayRefSlow(a.output_sizes), product.sym_sizes()),
                   "a product of shape ", product.sym_sizes(), " cannot be summed to ",
                   c10::IntArrayRef(a.output_sizes));
      return {product.sum_to_size(a.output_sizes)};
    },
});

// Adds each row's own low-rank adapter. A row whose index names none stays as it is.
template <typename Arguments>
constexpr Operator<Arguments> kAddAdaptersOperator{
    .contract =
        R"(input: float16[rows, columns], x: input[rows, width], weight_b: input[adapters, layers, added, rank],
                   indices: int32[rows], weight_a: input[adapters, layers, rank, width])",
    .check =
        [](const Arguments& a, Sizes& sizes) {
          ANYPU_EXPECT(a.weight_a.defined() || sizes["width"] == sizes["rank"],
                       "without weight_a, x must be as wide as the rank");
          ANYPU_EXPECT(a.layer_idx >= 0 && sizes["layers"] > a.layer_idx, "there is no layer ", a.layer_idx);
          const c10::SymInt count = a.y_slice_size == -1 ? sizes["columns"] : a.y_slice_size;
          ANYPU_EXPECT(a.y_offset >= 0 && count >= 0 && count <= sizes["added"] &&
                           sizes["added"] + a.y_offset <= sizes["columns"],
                       "the ", sizes["added"],
                       " rows of weight_b must cover y_slice_size, and fit in input from y_offset on");
        },
    .compute =
        [](const Arguments& a, Results) {
          const int64_t count = a.y_slice_size == -1 ? a.input.size(1) : a.y_slice_size;
          const Tensor target = a.input.narrow(1, a.y_offset, count), sum = as_float(target);
          for (int64_t adapter = 0; adapter < a.weight_b.size(0); ++adapter) {
            const Tensor rows = (a.indices == adapter).nonzero().squeeze(1);
            Tensor x = as_float(a.x.index_select(0, rows));
            if (a.weight_a.defined()) x = x.mm(as_float(a.weight_a[adapter][a.layer_idx]).t());
            sum.index_add_(0, rows, x.mm(as_float(a.weight_b[adapter][a.layer_idx].narrow(0, 0, count)).t()),
                           a.scale);
          }
          target.copy_(sum);
        },
};

// Both change their first argument.
const Define<NpuBatchGatherMatmul> kAddAdapters(kAddAdaptersOperator<NpuBatchGatherMatmul>);
const Define<NpuBatchGatherMatmulInPlace> kAddAdaptersInPlace(
    kAddAdaptersOperator<NpuBatchGatherMatmulInPlace>);

}  // namespace
}  // namespace anypu::vendor_ops
