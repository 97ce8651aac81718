// Dtypes and arguments that a card's kernels take, and PyTorch's own refuse.

#include <algorithm>
#include <utility>

#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/where.h>

#include "npu/aten/composing.h"
#include "npu/aten/registration.h"
#include "npu/handles.h"
#include "npu/kernels/library.h"
#include "npu/rules/observer.h"

namespace anypu::npu {
namespace {

using at::Tensor;

Tensor promoting_addmv(const Tensor& self, const Tensor& matrix, const Tensor& vector, const at::Scalar& beta,
                       const at::Scalar& alpha) {
  const at::ScalarType dtype = at::native::result_type(at::TensorList{self, matrix, vector});
  return run_plain_kernel("aten::addmv", "", self.to(dtype), matrix.to(dtype), vector.to(dtype), beta, alpha);
}

Tensor hardsigmoid_on_card(const Tensor& self) {
  const Tensor values = self.scalar_type() == at::kInt ? self.to(at::kFloat) : self;
  return run_plain_kernel("aten::hardsigmoid", "", values).to(self.scalar_type());
}

Tensor& hardsigmoid_in_place_on_card(Tensor& self) {
  if (self.scalar_type() == at::kInt) return self.copy_(hardsigmoid_on_card(self));
  run_plain_kernel("aten::hardsigmoid_", "", self);
  return self;
}

Tensor& normal_on_card(Tensor& self, double mean, double deviation, std::optional<at::Generator> generator) {
  const bool is_whole = at::isIntegralType(self.scalar_type(), /*includeBool=*/true);
  const Tensor drawn = is_whole ? self.new_empty(self.sizes(), at::kFloat) : self;
  run_plain_kernel("aten::normal_", "", drawn, mean, deviation, std::move(generator));
  return is_whole ? self.copy_(drawn) : self;
}

// The norm of order 0 counts the elements that are not 0.
Tensor renorm_on_card(const Tensor& self, const at::Scalar& order, int64_t dim, const at::Scalar& limit) {
  if (!order.equal(0) || self.dim() < 2 || !self.is_floating_point() || limit.toDouble() < 0) {
    return run_plain_kernel("aten::renorm", "", self, order, dim, limit);
  }
  const Tensor slices = self.transpose(dim, -1);
  const Tensor counts = (slices != 0).flatten(0, -2).sum(0, /*keepdim=*/false, at::kFloat);
  const Tensor factors = at::where(counts > limit, (counts + 1e-7).reciprocal_().mul_(limit), 1);
  return self.new_empty(self.sizes()).copy_((slices * factors).transpose(dim, -1));
}

Tensor nnpack_convolution_on_card(const Tensor& input, const Tensor& weight,
                                  const std::optional<Tensor>& bias, c10::IntArrayRef padding,
                                  c10::IntArrayRef stride) {
  return at::conv2d(input, weight, bias, stride, padding);
}

void invert_half_precision(torch::jit::Stack& stack, size_t arguments, c10::function_ref<void()> compose) {
  const size_t first = stack.size() - arguments;
  const auto is_half = [](const c10::IValue& value) { return value.toTensor().scalar_type() == at::kHalf; };
  if (!std::ranges::all_of(torch::jit::last(stack, arguments), is_half)) return compose();
  const Tensor wide = stack[first].toTensor().to(at::kFloat);
  const Tensor out = arguments == 2 ? std::exchange(stack.back(), wide.new_empty({0})).toTensor() : Tensor();
  stack[first] = wide;
  compose();
  const Tensor inverse = stack.back().toTensor();
  if (out.defined()) at::native::resize_output(out, inverse.sizes());
  stack.back() = out.defined() ? out.copy_(inverse) : inverse.to(at::kHalf);
}

// An LSTM takes float32 weights and states beside a float16 input. Autocast does its own casting.
void follow_half_input(torch::jit::Stack& stack, size_t arguments, c10::function_ref<void()> compose) {
  const size_t first = stack.size() - arguments;
  if (stack[first].toTensor().scalar_type() != at::kHalf ||
      at::autocast::is_autocast_enabled(at::kPrivateUse1))
    return compose();
  const auto narrowed = [](const Tensor& tensor) {
    return tensor.defined() && tensor.scalar_type() == at::kFloat ? tensor.to(at::kHalf) : tensor;
  };
  for (size_t i = first + 1; i < stack.size(); ++i) {
    if (stack[i].isTensor()) stack[i] = narrowed(stack[i].toTensor());
    if (!stack[i].isTensorList()) continue;
    std::vector<Tensor> tensors = stack[i].toTensorVector();
    std::ranges::transform(tensors, tensors.begin(), narrowed);
    stack[i] = tensors;
  }
  compose();
}

}  // namespace

void register_card_forms() {
  if (!chip().is_card()) return;
  kernel_library()
      .impl("addmv", TORCH_FN(promoting_addmv))
      .impl("hardsigmoid", TORCH_FN(hardsigmoid_on_card))
      .impl("hardsigmoid_", TORCH_FN(hardsigmoid_in_place_on_card))
      .impl("normal_", TORCH_FN(normal_on_card))
      .impl("renorm", TORCH_FN(renorm_on_card))
      .impl("_nnpack_spatial_convolution", TORCH_FN(nnpack_convolution_on_card));
  for (const char* name : {"aten::inverse", "aten::inverse.out"})
    adapt_composite(name, invert_half_precision);
  for (const char* name : {"aten::lstm_cell", "aten::lstm.input", "aten::lstm.data"})
    adapt_composite(name, follow_half_input);
}

}  // namespace anypu::npu
