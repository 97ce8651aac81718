#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/vision/schemas.h"

namespace anypu::vendor_ops {
namespace {

// The wrappers read one entry of each list for each spatial dimension, and ignore the others.
struct ConvolutionWindow {
  template <typename Arguments>
  explicit ConvolutionWindow(const Arguments& a)
      : stride(a.stride), padding(a.padding), dilation(a.dilation), extra(a.stride.size()), groups(a.groups) {
    if constexpr (requires { a.output_padding; }) {
      is_transposed = true;
      extra = a.output_padding;
    }
    check(a.input, a.weight);
  }

  Tensor apply(const Tensor& input, const Tensor& weight, const Tensor& bias) const {
    const at::ScalarType type = input.scalar_type();
    return at::convolution(input, weight.to(type), bias.defined() ? bias.to(type) : bias, stride, padding,
                           dilation, is_transposed, extra, groups);
  }

  std::vector<int64_t> stride, padding, dilation, extra;
  int64_t groups;
  bool is_transposed = false;
  Output output;

 private:
  void check(const Tensor& input, const Tensor& weight) {
    const int64_t rank = input.dim() - 2;
    ANYPU_EXPECT((rank == 2 || rank == 3) && weight.dim() == input.dim() && weight.sym_numel() > 0,
                 "input and weight must both have 4 or 5 dimensions, and weight cannot be empty");
    for (std::vector<int64_t>* list : {&stride, &padding, &dilation, &extra}) {
      ANYPU_EXPECT(std::ssize(*list) >= rank, "stride, padding and dilation must each have ", rank,
                   " entries");
      list->resize(rank);
    }
    ANYPU_EXPECT(groups > 0 && weight.sym_size(0) % groups == 0 &&
                     input.sym_size(1) == (is_transposed ? weight.sym_size(0) : weight.sym_size(1) * groups),
                 "weight ", weight.sym_sizes(), " in ", groups, " groups does not fit input ",
                 input.sym_sizes());
    output =
        Output::tensor({input.sym_size(0), is_transposed ? weight.sym_size(1) * groups : weight.sym_size(0)},
                       input.scalar_type());
    for (int64_t dim = 0; dim < rank; ++dim) {
      ANYPU_EXPECT(stride[dim] > 0 && dilation[dim] > 0 && padding[dim] >= 0,
                   "stride and dilation must be positive, and padding not negative");
      const c10::SymInt size = input.sym_size(dim + 2),
                        reach = (weight.sym_size(dim + 2) - 1) * dilation[dim] + 1;
      const c10::SymInt room = is_transposed
                                   ? (size - 1) * stride[dim] - 2 * padding[dim] + reach + extra[dim] - 1
                                   : size + 2 * padding[dim] - reach;
      ANYPU_EXPECT(size > 0 && room >= 0, "input ", input.sym_sizes(), " is too small for weight ",
                   weight.sym_sizes());
      output.shape.push_back((is_transposed ? room : room / stride[dim]) + 1);
    }
  }
};

template <typename Arguments>
Outputs prepare_convolution(const Arguments& a) {
  const Output output = ConvolutionWindow(a).output;
  expect_shape("bias", a.bias, {{output.shape[1]}});
  return {output};
}

// These have no gradient on a card.
template <typename Arguments>
constexpr Operator<Arguments> plain_convolution(const char* contract,
                                                Splits (*splits)(const Arguments&) = nullptr) {
  return {.contract = contract,
          .prepare = prepare_convolution<Arguments>,
          .splits = splits,
          .reference = [](const Arguments& a) -> Tensors {
            return {ConvolutionWindow(a).apply(as_float(a.input), a.weight, a.bias)};
          }};
}

Splits split_images_or_filters(const NpuConv2d& a) {
  Splits splits{{{{"input", 0}}, {0}}};
  if (a.groups == 1) splits.push_back({{{"weight", 0}, {"bias", 0}}, {1}});
  return splits;
}

constexpr const char* kImageConvolutionContract =
    "input: float[batch, channels, height, width], weight: float, bias: float";
const Define<NpuConv2d> kImageConvolution(plain_convolution<NpuConv2d>(kImageConvolutionContract,
                                                                       split_images_or_filters));
const Define<NpuConvTranspose2d> kTransposedImageConvolution(
    plain_convolution<NpuConvTranspose2d>(kImageConvolutionContract));
const Define<NpuConv3d> kVolumeConvolution(plain_convolution<NpuConv3d>(
    "input: float[batch, channels, depth, height, width], weight: float, bias: float"));

template <typename Arguments>
constexpr Operator<Arguments> kDifferentiableConvolution{
    .contract = "input: float, weight: float, bias: float",
    .prepare = prepare_convolution<Arguments>,
    .compose = [](const Arguments& a) -> Tensors {
      return {ConvolutionWindow(a).apply(a.input, a.weight, a.bias)};
    },
};

const Define<NpuConvolution> kAnyConvolution(kDifferentiableConvolution<NpuConvolution>);
const Define<NpuConvolutionTranspose> kAnyTransposedConvolution(
    kDifferentiableConvolution<NpuConvolutionTranspose>);

const Define<NpuConv2dBackward> kImageConvolutionBackward({
    .contract = "input: float[batch, channels, height, width], weight: float, grad_output: float",
    .prepare = [](const NpuConv2dBackward& a) -> Outputs {
      expect_shape("grad_output", a.grad_output, {ConvolutionWindow(a).output.shape});
      Outputs all{Output::like(a.input), Output::tensor(a.weight.sym_sizes(), at::kFloat),
                  Output::tensor({a.weight.sym_size(0)}, a.grad_output.scalar_type())};
      for (size_t i = 0; i < all.size(); ++i) {
        if (!a.output_mask.toListRef()[i].toBool()) all[i] = Output::like({});
      }
      return all;
    },
    .splits =
        [](const NpuConv2dBackward& a) {
          Splits splits{{{{"input", 0}, {"grad_output", 0}}, {0, Split::kPartial, Split::kPartial}}};
          if (a.groups == 1) splits.push_back({{{"weight", 0}, {"grad_output", 1}}, {Split::kPartial, 0, 0}});
          return splits;
        },
    .reference = [](const NpuConv2dBackward& a) -> Tensors {
      const ConvolutionWindow window(a);
      const auto [input, weight, bias] = at::convolution_backward(
          as_float(a.grad_output), as_float(a.input), as_float(a.weight), a.weight.sizes().slice(0, 1),
          window.stride, window.padding, window.dilation, false, window.extra, a.groups,
          a.output_mask.to<std::array<bool, 3>>());
      return {input, weight, bias};
    },
});

// The offsets and the length count blocks of 16 channels, and the last block is padded with zeros.
const Define<NpuStrideAdd> kAddChannelBlocks({
    .contract = "input: float[batch, channels, +positions], other: input[batch, others, *positions] -> "
                "input[batch, added, *positions]",
    .check =
        [](const auto& a, Sizes& sizes) {
          const auto covers = [&](const char* channels, double first) {
            return first >= 0 && (sizes[channels] + 15) / 16 >= static_cast<int64_t>(first + a.c1_len);
          };
          ANYPU_EXPECT(a.c1_len >= 1 && covers("channels", a.offset1) && covers("others", a.offset2),
                       "both tensors must have c1_len blocks of 16 channels from their offsets on");
          sizes.set("added", 16 * static_cast<int64_t>(a.c1_len));
        },
    .compute =
        [](const NpuStrideAdd& a, Results out) {
          out[0].zero_();
          for (const auto& [tensor, block] : {std::pair(a.input, a.offset1), std::pair(a.other, a.offset2)}) {
            const Tensor part = tensor.slice(1, 16 * static_cast<int64_t>(block)).slice(1, 0, out[0].size(1));
            out[0].narrow(1, 0, part.size(1)).add_(part);
          }
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
