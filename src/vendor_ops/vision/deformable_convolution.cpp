// Samples the input at moved places, lays each window's samples side by side, and convolves that with a
// stride of one window.

#include <ATen/ops/arange.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "vendor_ops/framework/derived_gradients.h"
#include "vendor_ops/vision/schemas.h"

namespace anypu::vendor_ops {
namespace {

#define ANYPU_DEFORMABLE_CONTRACT                                                                        \
  "input: float[batch, channels, height, width], weight: float[filters, inner, taps_down, taps_across]," \
  "offset: float[batch, moves, rows, columns], unsupported('the kernel has only the modulated form': "   \
  "modulated),"

template <typename Arguments>
void check_deformable(const Arguments& a, Sizes& sizes) {
  ANYPU_EXPECT(
      a.kernel_size.size() == 2 && a.stride.size() == 4 && a.padding.size() == 4 && a.dilation.size() == 4,
      "kernel_size must have 2 entries, and stride, padding and dilation 4");
  ANYPU_EXPECT(a.input.sym_numel() > 0 && a.weight.sym_numel() > 0, "input and weight cannot be empty");
  ANYPU_EXPECT(a.groups > 0 && sizes["inner"] * a.groups == sizes["channels"] &&
                   sizes["filters"] % a.groups == 0 && sizes["taps_down"] == a.kernel_size[0] &&
                   sizes["taps_across"] == a.kernel_size[1],
               "weight ", a.weight.sym_sizes(), " does not fit the channels, groups and kernel_size");
  ANYPU_EXPECT(a.deformable_groups > 0 && sizes["channels"] % a.deformable_groups == 0 &&
                   sizes["moves"] == 3 * a.deformable_groups * a.kernel_size[0] * a.kernel_size[1],
               "offset must have 3 channels for each tap of each deformable group, and these must divide the "
               "channels");
  for (const int dim : {2, 3}) {
    const c10::SymInt room = a.input.sym_size(dim) + a.padding[2 * dim - 4] + a.padding[2 * dim - 3] -
                             (a.kernel_size[dim - 2] - 1) * a.dilation[dim] - 1;
    ANYPU_EXPECT(a.stride[dim] > 0 && room >= 0 && a.offset.sym_size(dim) == room / a.stride[dim] + 1,
                 "offset ", a.offset.sym_sizes(), " must have the height and width of the result");
  }
}

// The channels of `offset` are [x, y or factor][deformable group][tap].
template <typename Arguments>
Tensor deformed_samples(const Arguments& a, const Tensor& input, const Tensor& offset) {
  const int64_t batch = input.size(0), height = input.size(2), width = input.size(3),
                groups = a.deformable_groups;
  const int64_t rows = offset.size(2), columns = offset.size(3), down = a.kernel_size[0],
                across = a.kernel_size[1];
  const Tensors moves = offset.reshape({batch, 3, groups, down, across, rows, columns})
                            .permute({1, 0, 2, 5, 3, 6, 4})
                            .reshape({3, batch, groups, rows * down, columns * across})
                            .unbind(0);
  const auto unmoved = [&](int dim) {
    const Tensor windows =
        at::arange(offset.size(dim), input.options()) * a.stride[dim] - a.padding[2 * dim - 4];
    return (windows.unsqueeze(1) + at::arange(a.kernel_size[dim - 2], input.options()) * a.dilation[dim])
        .flatten();
  };
  const Tensor x = (moves[0] + unmoved(3)).flatten(2).unsqueeze(2),
               y = (moves[1] + unmoved(2).unsqueeze(1)).flatten(2).unsqueeze(2);
  const Tensor left = x.detach().floor(), top = y.detach().floor();
  const Tensor pixels = input.reshape({batch, groups, -1, height * width});
  Tensor sum = input.new_zeros({});
  for (const int corner : {0, 1, 2, 3}) {
    const Tensor column = left + corner % 2, row = top + corner / 2;
    const Tensor is_outside = ~((column >= 0) & (column < width) & (row >= 0) & (row < height));
    const Tensor places = (row.to(at::kLong) * width + column.to(at::kLong)).masked_fill_(is_outside, 0);
    const Tensor share =
        (corner % 2 == 1 ? x - left : left + 1 - x) * (corner / 2 == 1 ? y - top : top + 1 - y);
    sum = sum +
          pixels.gather(3, places.expand({-1, -1, pixels.size(2), -1})) * share.masked_fill(is_outside, 0);
  }
  return (sum * moves[2].flatten(2).unsqueeze(2)).view({batch, -1, rows * down, columns * across});
}

const Define<NpuDeformableConv2d> kDeformableConvolution({
    .contract = ANYPU_DEFORMABLE_CONTRACT R"(bias: float[filters]
        -> input[batch, filters, rows, columns], input[batch, channels, rows*taps_down, columns*taps_across])",
    .check = check_deformable,
    .reference = [](const NpuDeformableConv2d& a) -> Tensors {
      const Tensor samples = deformed_samples(a, as_float(a.input), as_float(a.offset));
      return {at::convolution(samples, as_float(a.weight), a.bias.defined() ? as_float(a.bias) : a.bias,
                              a.kernel_size, {0, 0}, {1, 1}, false, {0, 0}, a.groups),
              samples};
    },
    .gradient =
        "npu_deformable_conv2dbk(grad_output=grad[0], offset_out=result[1]) -> input, weight, offset, bias",
});

const Define<NpuDeformableConv2dbk> kDeformableConvolutionBackward({
    .contract = ANYPU_DEFORMABLE_CONTRACT R"(grad_output: float[batch, filters, rows, columns],
        offset_out: float[batch, channels, rows*taps_down, columns*taps_across]
        -> like(input), like(weight), like(offset), grad_output[filters])",
    .check = check_deformable,
    .reference = [](const NpuDeformableConv2dbk& a) -> Tensors {
      const auto [samples, weight, bias] = at::convolution_backward(
          as_float(a.grad_output), as_float(a.offset_out), as_float(a.weight), a.weight.sizes().slice(0, 1),
          a.kernel_size, {0, 0}, {1, 1}, false, {0, 0}, a.groups, {true, true, true});
      // In float64, since the gradient of an offset is the small difference of its corners' large sums.
      const Tensors moved = differentiate(
          {a.input.to(at::kDouble), a.offset.to(at::kDouble)},
          [&](const Tensors& x) { return Tensors{deformed_samples(a, x[0], x[1])}; }, samples);
      return {moved[0], weight, moved[1], bias};
    },
});

#undef ANYPU_DEFORMABLE_CONTRACT

}  // namespace
}  // namespace anypu::vendor_ops
