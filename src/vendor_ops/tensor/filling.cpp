#include <cmath>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "npu/handles.h"
#include "vendor_ops/tensor/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<OneInPlace> kFillWithOnes({
    .contract = "input: any[*all]",
    .compute = [](const auto& a, Results) { a.input.fill_(1); },
});

// On a card it draws the numbers that a GPU would. No draw here is a card's.
const Define<NpuSimExponentialInPlace> kFillExponentially({
    .contract = "input: float[*all]",
    .check = [](const auto& a,
                Sizes&) { ANYPU_EXPECT(a.lambd > 0, "it expects lambd > 0.0, but found lambd=", a.lambd); },
    .draws = [](const auto&) { return true; },
    .compose = [](const NpuSimExponentialInPlace& a) -> Tensors {
      return {std::isinf(a.lambd) ? a.input.zero_()
                                  : a.input.exponential_(a.lambd, a.generator.toOptional<at::Generator>())};
    },
});

// It takes no notice of shapes and strides.
Tensors copy_memory(const CopyMemoryInPlace& a) {
  const at::NoGradGuard has_no_gradient;
  const auto memory_of = [&](const char* name, const Tensor& tensor) {
    const c10::SymInt count = a.input.sym_numel();
    ANYPU_EXPECT(is_abstract(tensor) || (tensor.sym_storage_offset() + count) * tensor.element_size() <=
                                            tensor.storage().sym_nbytes(),
                 "the memory of ", name, " does not hold ", count, " elements");
    return tensor.as_strided_symint({count}, {c10::SymInt(1)});
  };
  ANYPU_EXPECT(a.src.device() == a.input.device(), "src must be on ", a.input.device(), ", but is on ",
               a.src.device());
  memory_of("input", a.input).copy_(memory_of("src", a.src));
  if (!a.non_blocking && !is_abstract(a.input)) {
    const c10::impl::VirtualGuardImpl device(a.input.device().type());
    device.synchronizeStream(device.getStream(a.input.device()));
  }
  return {a.input};
}

const Define<CopyMemoryInPlace> kCopyMemory({.contract = "input: any, src: input", .compose = copy_memory});

// `num_classes` is the axis of the classes. Before the 950 the result is float32, and is shaped as if that
// axis were the last.
Outputs prepare_one_hot(const NpuOneHot& a) {
  ANYPU_EXPECT(a.num_classes >= -1 && a.num_classes <= a.input.dim(),
               "num_classes is an axis, and must be from -1 to ", a.input.dim(), ", but is ", a.num_classes);
  ANYPU_EXPECT_SUPPORTED(a.depth >= 0, "depth cannot be negative: anypu does not find it from the values");
  Output output = Output::tensor(a.input.sym_sizes(), at::kFloat);
  const bool follows_arguments = npu::chip().series == "950";
  output.shape.insert(
      follows_arguments && a.num_classes >= 0 ? output.shape.begin() + a.num_classes : output.shape.end(),
      a.depth);
  if (follows_arguments) {
    const at::ScalarType type = a.call.argument("on_value").toScalar().type();
    ANYPU_EXPECT_OR(kType, type == a.call.argument("off_value").toScalar().type(),
                    "on_value and off_value must have the same dtype");
    if (type != at::kDouble) output.dtype = type;
  }
  return {output};
}

const Define<NpuOneHot> kOneHot({
    .prepare = prepare_one_hot,
    .compute =
        [](const NpuOneHot& a, Results out) {
          const Tensor classes = a.input.to(at::kLong);
          const Tensor is_on =
              (classes.unsqueeze(-1) == at::arange(a.depth, classes.options())).movedim(-1, a.num_classes);
          out[0]
              .fill_(a.call.argument("off_value").toScalar())
              .masked_fill_(is_on.reshape(out[0].sizes()), a.call.argument("on_value").toScalar());
        },
});

// Along the last of several dimensions, each entry of the first has its own range. Otherwise all ranges apply
// everywhere.
bool has_range_for_each_row(const NpuMaskedFillRange& a) {
  return a.input.dim() > 1 && c10::maybe_wrap_dim(a.axis, a.input.dim()) == a.input.dim() - 1;
}

void fill_ranges(const NpuMaskedFillRange& a, Results out) {
  out[0].copy_(a.input);
  const Tensor places = at::arange(a.input.size(a.axis), a.start.options());
  c10::DimVector shape(a.input.dim(), 1);
  shape[c10::maybe_wrap_dim(a.axis, a.input.dim())] = places.size(0);
  if (has_range_for_each_row(a)) shape[0] = a.input.size(0);
  for (int64_t i = 0; i < a.value.size(0); ++i) {
    const Tensor inside = (places >= a.start[i].unsqueeze(1)) & (places < a.end[i].unsqueeze(1));
    out[0].masked_fill_((has_range_for_each_row(a) ? inside : inside.any(0)).view(shape), a.value[i]);
  }
}

const Define<NpuMaskedFillRange> kFillRanges({
    .contract = "input: any[+all], start: index[values, ranges], end: like(start), value: input[values] -> "
                "like(input)",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.axis >= -a.input.dim() && a.axis < a.input.dim(), "input has no axis ", a.axis);
          ANYPU_EXPECT_SUPPORTED(
              a.input.dim() <= 3 && (!has_range_for_each_row(a) || sizes["ranges"] == a.input.sym_size(0)),
              "what it does is published only for up to 3 dimensions, and along the last only "
              "for one range to each row");
        },
    .compute = fill_ranges,
});

}  // namespace
}  // namespace anypu::vendor_ops
