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

}  // namespace
}  // namespace anypu::vendor_ops
