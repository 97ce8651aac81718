// Adds each expert's weight gradient to a sum in float32.

#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/training/schemas.h"

namespace anypu::vendor_ops {
namespace {

#define ANYPU_GROUPED_ADD_CONTRACT                                                            \
  "x: float16|bfloat16[tokens, rows], weight: x[tokens, columns], group_list: int64[groups]," \
  "input: float32[+all], group_list_type = 0|1|None,"                                         \
  "unsupported('the kernel has one form': transpose_x, transpose_weight, group_type)"

template <typename Arguments>
void check_sum_of_gradients(const Arguments& a, Sizes& sizes) {
  ANYPU_EXPECT(a.input.sym_numel() == sizes["groups"] * sizes["rows"] * sizes["columns"], "input of shape ",
               a.input.sym_sizes(), " does not hold ", sizes["groups"], " matrices of ", sizes["rows"],
               " by ", sizes["columns"]);
}

Tensor sum_with_gradients(const auto& a) {
  const Tensor sum = a.input.clone(at::MemoryFormat::Contiguous);
  const Tensor matrices = sum.view({a.group_list.size(0), a.x.size(1), a.weight.size(1)});
  for (const RowGroup& group :
       read_groups("group_list", a.group_list, a.group_list_type.value_or(kTotals), a.x.size(0))) {
    const auto rows = [&](const Tensor& all) { return as_float(all.narrow(0, group.begin, group.size)); };
    matrices[group.index].addmm_(rows(a.x).t(), rows(a.weight));
  }
  return sum;
}

const Define<NpuGroupedMatmulAdd> kGroupedAdd({
    .contract = ANYPU_GROUPED_ADD_CONTRACT " -> like(input)",
    .check = check_sum_of_gradients,
    .reference = [](const auto& a) -> Tensors { return {sum_with_gradients(a)}; },
});

const Define<NpuGroupedMatmulAddInPlace> kGroupedAddInPlace({
    .contract = ANYPU_GROUPED_ADD_CONTRACT,
    .check = check_sum_of_gradients,
    .splits = [](const auto& a) -> Splits {
      if (a.input.sym_size(-1) != a.weight.sym_size(1)) return {};
      return {{{{"input", a.input.dim() - 1}, {"weight", 1}}, {}}};
    },
    .compute = [](const auto& a, Results) { a.input.copy_(sum_with_gradients(a)); },
});

}  // namespace
}  // namespace anypu::vendor_ops
