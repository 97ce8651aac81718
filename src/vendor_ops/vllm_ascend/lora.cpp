// Substitutes for vllm-ascend's LoRA kernels. Each row is multiplied by its adapter's weight, and a negative
// adapter leaves its row of `y` as it is. `bgmv` lists the adapters by row, and `sgmv` by sequence.

#include <set>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/vllm_ascend/schemas.h"

namespace anypu::vendor_ops {
namespace {

void check_adapters(const Tensor& weight, const Tensor& x, const c10::SymInt& width) {
  const c10::SymInt count = weight.sym_size(0), inner = x.sym_size(1);
  expect_shape("weight", weight, {{count, width, inner}, {count, 1, width, inner}});
}

template <typename Arguments>
void check_shrink(const Arguments& a, Sizes& /*sizes*/) {
  check_adapters(a.weight, a.x, a.y.sym_size(1));
  ANYPU_EXPECT(a.x.sym_size(1) > a.y.sym_size(1), "x must be wider than y");
}

template <typename Arguments>
void check_expand(const Arguments& a, Sizes& /*sizes*/) {
  check_adapters(a.weight, a.x, a.slice_size);
  ANYPU_EXPECT(a.x.sym_size(1) <= a.slice_size, "x cannot be wider than slice_size");
  ANYPU_EXPECT(a.slice_offset >= 0 && a.y.sym_size(1) >= a.slice_offset + a.slice_size,
               "slice_offset and slice_size must lie within the ", a.y.sym_size(1), " columns of y");
}

template <typename Arguments>
Tensor adapters_by_row(const Arguments& a) {
  const int64_t rows = a.x.size(0);
  const RowGroups sequences = read_groups("seq_len", a.seq_len, kSizes, rows);
  // Rows past the last sequence get -1.
  return for_each_row(a.lora_indices + 1, sequences, rows).flatten() - 1;
}

// Writes the products times `scale` to y, or adds them without one.
void apply_adapters(const Tensor& x, const Tensor& weight, const Tensor& adapters, const Tensor& y,
                    std::optional<double> scale) {
  const std::vector<int64_t> listed = integers_in(adapters);
  for (const int64_t adapter : std::set(listed.begin(), listed.end())) {
    if (adapter < 0) continue;
    ANYPU_EXPECT_VALUE(adapter < weight.size(0), "adapter ", adapter, " is named, but there are ",
                       weight.size(0));
    const Tensor rows = (adapters == adapter).nonzero().squeeze(1);
    const Tensor product = as_float(x.index_select(0, rows)).mm(as_float(weight[adapter].flatten(0, -2)).t());
    y.index_copy_(0, rows,
                  (scale ? product * *scale : product + y.index_select(0, rows)).to(y.scalar_type()));
  }
}

#define ANYPU_SHRINK_CONTRACT "x: float16|bfloat16[rows, inner], weight: x[+weights], y: float32[rows, rank],"
#define ANYPU_EXPAND_CONTRACT "y: float16|bfloat16[rows, width], weight: y[+weights], x: float32[rows, rank],"
#define ANYPU_SEQUENCES_CONTRACT "lora_indices: int64[sequences], seq_len: int64[sequences]"

const Define<PrivateCAscendBgmvShrink> kShrinkByRow({
    .contract = ANYPU_SHRINK_CONTRACT "indices: int64[rows]",
    .check = check_shrink,
    .compute = [](const auto& a, Results) { apply_adapters(a.x, a.weight, a.indices, a.y, a.scale); },
});

const Define<PrivateCAscendSgmvShrink> kShrinkBySequence({
    .contract = ANYPU_SHRINK_CONTRACT ANYPU_SEQUENCES_CONTRACT,
    .check = check_shrink,
    .compute = [](const auto& a,
                  Results) { apply_adapters(a.x, a.weight, adapters_by_row(a), a.y, a.scale); },
});

const Define<PrivateCAscendBgmvExpand> kExpandByRow({
    .contract = ANYPU_EXPAND_CONTRACT "indices: int64[rows]",
    .check = check_expand,
    .compute =
        [](const auto& a, Results) {
          apply_adapters(a.x, a.weight, a.indices, a.y.narrow(1, a.slice_offset, a.slice_size), {});
        },
});

const Define<PrivateCAscendSgmvExpand> kExpandBySequence({
    .contract = ANYPU_EXPAND_CONTRACT ANYPU_SEQUENCES_CONTRACT,
    .check = check_expand,
    .compute =
        [](const auto& a, Results) {
          apply_adapters(a.x, a.weight, adapters_by_row(a), a.y.narrow(1, a.slice_offset, a.slice_size), {});
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
