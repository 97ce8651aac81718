// PyTorch's quantized tensors, with the operators that a card has for them. Each works on the integers.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_empty_affine_quantized.h>
#include <ATen/ops/_empty_per_channel_affine_quantized.h>
#include <ATen/ops/empty.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>

#include "npu/aten/borrowed_kernels.h"
#include "npu/aten/registration.h"
#include "npu/errors.h"
#include "npu/kernels/library.h"

namespace anypu::npu {
namespace {

// A plain tensor over the same memory.
at::Tensor integers_of(const at::Tensor& quantized) {
  const at::ScalarType dtype = quantized.scalar_type();
  TORCH_CHECK(dtype == at::kQInt8 || dtype == at::kQUInt8 || dtype == at::kQInt32,
              "npu has the quantized types qint8, quint8 and qint32, not ", dtype,
              ops_error(ErrorCode::kNotSupported));
  return at::empty({0}, at::device(quantized.device()).dtype(c10::toUnderlying(dtype)))
      .set_(quantized.storage(), quantized.storage_offset(), quantized.sizes(), quantized.strides());
}

bool is_per_tensor(const at::Tensor& quantized) { return quantized.qscheme() == at::kPerTensorAffine; }

// As float32, in a shape that broadcasts.
at::Tensor along_channels(const at::Tensor& quantized, const at::Tensor& parameters) {
  std::vector<int64_t> sizes(quantized.dim(), 1);
  sizes.at(quantized.q_per_channel_axis()) = -1;
  return parameters.to(quantized.device(), at::kFloat).view(sizes);
}

at::Tensor fill_quantized(const at::Tensor& to, const at::Tensor& from) {
  TORCH_CHECK(from.scalar_type() == at::kFloat, "Quantize only works on Float Tensor, got ",
              from.scalar_type(), ops_error(ErrorCode::kType));
  const at::Tensor integers = integers_of(to);
  const at::Tensor steps = is_per_tensor(to)
                               ? (from * (1 / static_cast<float>(to.q_scale()))).round() + to.q_zero_point()
                               : (from * along_channels(to, to.q_per_channel_scales()).reciprocal()).round() +
                                     along_channels(to, to.q_per_channel_zero_points());
  const int64_t lowest = to.scalar_type() == at::kQInt32  ? INT32_MIN
                         : to.scalar_type() == at::kQInt8 ? INT8_MIN
                                                          : 0;
  const int64_t count = int64_t{1} << (8 * to.itemsize());
  // float32 cannot hold the largest int32, so the exact limit comes after the cast.
  integers.copy_(steps.clamp(lowest, lowest + count).to(at::kLong).clamp_max(lowest + count - 1));
  return to;
}

at::Tensor quantize_per_tensor(const at::Tensor& self, double scale, int64_t zero_point,
                               at::ScalarType dtype) {
  return fill_quantized(
      at::_empty_affine_quantized(self.sizes(), self.options().dtype(dtype), scale, zero_point), self);
}

at::Tensor quantize_per_channel(const at::Tensor& self, const at::Tensor& scales,
                                const at::Tensor& zero_points, int64_t axis, at::ScalarType dtype) {
  TORCH_CHECK(axis >= 0 && axis < self.dim() && scales.numel() == self.size(axis) &&
                  zero_points.numel() == scales.numel(),
              "quantize_per_channel: expected a scale and a zero point for each place along axis ", axis,
              " of ", self.sizes(), ", but got ", scales.numel(), " and ", zero_points.numel(),
              ops_error(ErrorCode::kParam));
  return fill_quantized(at::_empty_per_channel_affine_quantized(self.sizes(), scales, zero_points, axis,
                                                                self.options().dtype(dtype)),
                        self);
}

at::Tensor dequantize(const at::Tensor& self) {
  const at::Tensor steps = integers_of(self).to(at::kFloat);
  if (is_per_tensor(self)) return (steps - self.q_zero_point()) * self.q_scale();
  return (steps - along_channels(self, self.q_per_channel_zero_points())) *
         along_channels(self, self.q_per_channel_scales());
}

at::Tensor copy_of_integers(const at::Tensor& self) { return integers_of(self).clone(); }

at::Tensor copy_quantized(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  TORCH_CHECK(to.is_quantized(),
              "Copying from quantized Tensor to non-quantized Tensor is not allowed, please use dequantize",
              ops_error(ErrorCode::kType));
  if (!from.is_quantized()) return fill_quantized(to, from.to(to.device()));
  TORCH_CHECK(to.scalar_type() == from.scalar_type() && to.qscheme() == from.qscheme(),
              "A copy between quantized tensors needs the same dtype and qscheme",
              ops_error(ErrorCode::kType));
  integers_of(to).copy_(integers_of(from), non_blocking);
  at::set_quantizer_(to, is_per_tensor(from) ? at::get_qtensorimpl(from)->quantizer()
                                             : at::make_per_channel_affine_quantizer(
                                                   from.q_per_channel_scales().to(to.device()),
                                                   from.q_per_channel_zero_points().to(to.device()),
                                                   from.q_per_channel_axis(), from.scalar_type()));
  return to;
}

at::Tensor empty_with_parameters_of(const at::Tensor& self) {
  if (is_per_tensor(self))
    return at::_empty_affine_quantized(self.sizes(), self.options(), self.q_scale(), self.q_zero_point());
  return at::_empty_per_channel_affine_quantized(self.sizes(), self.q_per_channel_scales(),
                                                 self.q_per_channel_zero_points(), self.q_per_channel_axis(),
                                                 self.options());
}

at::Tensor clone_quantized(const at::Tensor& self, std::optional<at::MemoryFormat> /*format*/) {
  return copy_quantized(self, empty_with_parameters_of(self), /*non_blocking=*/false);
}

at::Tensor flip_quantized(const at::Tensor& self, c10::IntArrayRef dims) {
  TORCH_CHECK(is_per_tensor(self), "flip: Setting strides is possible only on uniformly quantized tensors",
              ops_error(ErrorCode::kNotSupported));
  at::Tensor flipped = empty_with_parameters_of(self);
  integers_of(flipped).copy_(integers_of(self).flip(dims));
  return flipped;
}

}  // namespace

void register_quantized_tensors() {
  constexpr auto kKey = c10::DispatchKey::QuantizedPrivateUse1;
  kernel_library()
      .impl("quantize_per_tensor", TORCH_FN(quantize_per_tensor))
      .impl("quantize_per_channel", TORCH_FN(quantize_per_channel));
  borrow_kernels(
      kKey, c10::DispatchKey::QuantizedCPU,
      "_empty_affine_quantized _empty_per_channel_affine_quantized empty_quantized empty.memory_format "
      "empty_strided empty_like as_strided view _reshape_alias qscheme q_scale q_zero_point "
      "q_per_channel_scales q_per_channel_zero_points q_per_channel_axis");
  kernel_library("aten", kKey)
      .impl("dequantize.self", TORCH_FN(dequantize))
      .impl("int_repr", TORCH_FN(copy_of_integers))
      .impl("_copy_from", TORCH_FN(copy_quantized))
      .impl("clone", TORCH_FN(clone_quantized))
      .impl("flip", TORCH_FN(flip_quantized));
  refuse_other_operators(kKey, "quantized");
}

}  // namespace anypu::npu
