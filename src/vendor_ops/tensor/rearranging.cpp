// Operators that only move elements.

#include <ATen/ExpandUtils.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/tensor/schemas.h"

namespace anypu::vendor_ops {
namespace {

Tensor permuted_by(const Tensor& input, c10::IntArrayRef perm) {
  uint64_t seen = 0;
  for (const int64_t dim : perm) {
    if (dim >= -input.dim() && dim < input.dim()) seen |= uint64_t{1} << (dim + input.dim()) % input.dim();
  }
  ANYPU_EXPECT(std::ssize(perm) == input.dim() && seen + 1 == uint64_t{1} << input.dim(),
               "perm must name each of ", input.dim(), " dimensions once, but is ", perm);
  return input.permute(perm);
}

c10::SymIntArrayRef same_count_as(const Tensor& input, c10::IntArrayRef shape) {
  for (const int64_t size : shape) ANYPU_EXPECT(size >= 0, "shape cannot be negative, but is ", shape);
  ANYPU_EXPECT(input.sym_numel() == c10::multiply_integers(shape), "shape is ", shape, ", but input has ",
               input.sym_numel(), " elements");
  return c10::fromIntArrayRefSlow(shape);
}

const Define<NpuTranspose> kPermutedCopy({
    .prepare = [](const auto& a) -> Outputs { return {Output::like(permuted_by(a.input, a.perm))}; },
    .splits =
        [](const auto& a) {
          Splits splits;
          for (const int64_t dim : a.perm)
            splits.push_back({{{"input", c10::maybe_wrap_dim(dim, a.input.dim())}}, {std::ssize(splits)}});
          return splits;
        },
    .reference = [](const auto& a) -> Tensors { return {a.input.permute(a.perm)}; },
});

const Define<NpuConfusionTranspose> kConfusionTranspose({
    .compose = [](const auto& a) -> Tensors {
      same_count_as(a.input, a.shape);
      const Tensor moved = permuted_by(a.transpose_first ? a.input : a.input.reshape(a.shape), a.perm)
                               .clone(at::MemoryFormat::Contiguous);
      return {a.transpose_first ? moved.view(a.shape) : moved};
    },
});

const Define<NpuReshape> kReshapedCopy({
    .prepare = [](const auto& a) -> Outputs {
      return {Output::tensor(same_count_as(a.input, a.shape), a.input.scalar_type())};
    },
    .reference = [](const auto& a) -> Tensors { return {a.input.reshape(a.shape)}; },
});

const Define<NpuBroadcast> kBroadcastCopy({
    .prepare = [](const auto& a) -> Outputs {
      for (const int64_t size : a.size) ANYPU_EXPECT(size >= 0, "size cannot be negative, but holds ", size);
      const c10::SymIntArrayRef shape = c10::fromIntArrayRefSlow(a.size);
      ANYPU_EXPECT(at::is_expandable_to(a.input.sym_sizes(), shape), "input of shape ", a.input.sym_sizes(),
                   " does not broadcast to ", shape);
      return {Output::tensor(shape, a.input.scalar_type())};
    },
    .reference = [](const auto& a) -> Tensors { return {a.input.expand(a.size)}; },
});

// Unlike PyTorch's, the pairs start at the first dimension.
int64_t padding_at(const NpuPad& a, int64_t place) {
  const int64_t padding = place < std::ssize(a.paddings) ? a.paddings[place] : 0;
  ANYPU_EXPECT(padding >= 0, "paddings cannot be negative, but holds ", padding);
  return padding;
}

const Define<NpuPad> kZeroPadding({
    .prepare = [](const auto& a) -> Outputs {
      Output padded = Output::like(a.input);
      for (int64_t dim = 0; dim < a.input.dim(); ++dim)
        padded.shape[dim] += padding_at(a, 2 * dim) + padding_at(a, 2 * dim + 1);
      return {padded};
    },
    .compute =
        [](const auto& a, Results out) {
          Tensor inside = out[0].zero_();
          for (int64_t dim = 0; dim < a.input.dim(); ++dim)
            inside = inside.narrow(dim, padding_at(a, 2 * dim), a.input.size(dim));
          inside.copy_(a.input);
        },
});

// Not PyTorch's gather: the result has the dimensions of the index in place of the first.
const Define<NpuGatherSparseIndex> kGatherRows({
    .contract = "input: any[rows, *each], index: int32|int64[*places] -> input[*places, *each]",
    .check =
        [](const auto& a, Sizes&) {
          ANYPU_EXPECT(a.input.dim() + a.index.dim() <= 9, "the result can have at most 8 dimensions");
        },
    .compute =
        [](const auto& a, Results out) {
          expect_within("index", a.index, 0, a.input.size(0));
          out[0].copy_(a.input.index_select(0, a.index.flatten()).view(out[0].sizes()));
        },
    .gradient = "grad[0], input, index -> input",
    .backward =
        [](const NpuGatherSparseIndex& a, const Values&, const Values& grads) {
          return a.call.call("npu::npu_gather_sparse_index_backward",
                             {{"grad", grads[0]}, {"self_sizes", a.input.sym_sizes()}});
        },
});

const Define<NpuGatherSparseIndexBackward> kGatherRowsBackward({
    .contract = "index: int32|int64[*places], grad: any[*places, *each]",
    .prepare = [](const NpuGatherSparseIndexBackward& a) -> Outputs {
      const c10::SymIntArrayRef shape = a.self_sizes;
      ANYPU_EXPECT(
          !shape.empty() && shape[0] >= 0 && shape.slice(1) == a.grad.sym_sizes().slice(a.index.dim()),
          "grad of shape ", a.grad.sym_sizes(), " does not hold rows of ", shape);
      return {Output::tensor(shape, a.grad.scalar_type())};
    },
    .compute =
        [](const auto& a, Results out) {
          expect_within("index", a.index, 0, out[0].size(0));
          const Tensor rows = a.grad.to(c10::promoteTypes(a.grad.scalar_type(), at::kFloat))
                                  .unsqueeze(0)
                                  .flatten(0, a.index.dim());
          out[0].copy_(rows.new_zeros(out[0].sizes()).index_add_(0, a.index.flatten(), rows));
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
