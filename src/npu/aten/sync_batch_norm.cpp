// The operators behind SyncBatchNorm, which the CPU has no kernels for. Statistics are at least float32.

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/var_mean.h>
#include <ATen/ops/where.h>

#include "npu/aten/composing.h"
#include "npu/aten/registration.h"
#include "npu/kernels/library.h"

namespace anypu::npu {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// An input whose second dimension is the channel, widened to the type of its statistics.
class Channels {
 public:
  explicit Channels(const Tensor& input) : values(input.to(at::toOpMathType(input.scalar_type()))) {
    TORCH_CHECK(input.dim() >= 2 && input.is_floating_point(),
                "Expected a floating input with a batch and a channel dimension, but got ",
                input.scalar_type(), " of size ", input.sizes());
    shape_.assign(input.dim(), 1);
    shape_[1] = input.size(1);
    for (int64_t dim = 0; dim < input.dim(); ++dim) {
      if (dim != 1) other_dims.push_back(dim);
    }
  }

  // One value a channel, shaped to broadcast against the input.
  Tensor spread(const Tensor& vector) const { return vector.to(values.scalar_type()).reshape(shape_); }

  const Tensor values;
  c10::DimVector other_dims;

 private:
  c10::DimVector shape_;
};

bool is_present(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

Tensor times_weight(const Tensor& invstd, const OptionalTensor& weight) {
  return is_present(weight) ? invstd * *weight : invstd;
}

// As on CUDA, a constant channel without eps gives zero instead of infinity.
Tensor inverse_deviation(const Tensor& variance, double eps) {
  return eps == 0 ? at::where(variance == 0, variance, variance.rsqrt()) : (variance + eps).rsqrt();
}

std::tuple<Tensor, Tensor> batch_stats(const Tensor& input, double eps) {
  const Channels channels(input);
  const auto [variance, mean] = at::var_mean(channels.values, channels.other_dims, /*unbiased=*/false);
  return {mean, inverse_deviation(variance, eps)};
}

// `means` and `invstds` have a row for each rank.
std::tuple<Tensor, Tensor> merge_batch_stats(const Tensor& /*input*/, const Tensor& means,
                                             const Tensor& invstds, const OptionalTensor& running_mean,
                                             const OptionalTensor& running_var, double momentum, double eps,
                                             const Tensor& counts) {
  TORCH_CHECK(means.dim() == 2 && means.sizes() == invstds.sizes() && counts.numel() == means.size(0),
              "Expected a row of statistics and a count for each rank, but got sizes ", means.sizes(), ", ",
              invstds.sizes(), " and ", counts.sizes());
  const Tensor weights = counts.to(means.scalar_type()).reshape({-1, 1});
  const Tensor total = weights.sum();
  const Tensor mean = (means * weights).sum(0) / total;
  const Tensor variances = at::where(invstds == 0, invstds, (invstds.pow(-2) - eps).clamp_min(0));
  const Tensor squares = ((variances + (means - mean).square()) * weights).sum(0);
  const auto update = [&](const OptionalTensor& running, const Tensor& value) {
    if (is_present(running)) running->copy_(running->to(value.scalar_type()).lerp(value, momentum));
  };
  update(running_mean, mean);
  update(running_var, squares / (total - 1));
  return {mean, inverse_deviation(squares / total, eps)};
}

Tensor normalize_batch(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                       const Tensor& mean, const Tensor& invstd, double /*eps*/) {
  const Channels channels(input);
  Tensor output =
      (channels.values - channels.spread(mean)).mul_(channels.spread(times_weight(invstd, weight)));
  if (is_present(bias)) output.add_(channels.spread(*bias));
  return output.to(input.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> sum_batch_gradients(const Tensor& grad, const Tensor& input,
                                                               const Tensor& mean, const Tensor& invstd,
                                                               const OptionalTensor& weight, bool for_input,
                                                               bool for_weight, bool for_bias) {
  const Channels channels(input);
  const Tensor wide_grad = grad.to(channels.values.scalar_type());
  const Tensor sum = wide_grad.sum(channels.other_dims);
  const Tensor centered_sum =
      (channels.values - channels.spread(mean)).mul_(wide_grad).sum(channels.other_dims);
  const at::ScalarType dtype = (is_present(weight) ? *weight : sum).scalar_type();
  return {for_input ? sum : Tensor(), for_input ? centered_sum : Tensor(),
          for_weight ? (centered_sum * invstd).to(dtype) : Tensor(),
          for_bias ? sum.clone().to(dtype) : Tensor()};
}

Tensor batch_input_gradient(const Tensor& grad, const Tensor& input, const Tensor& mean, const Tensor& invstd,
                            const OptionalTensor& weight, const Tensor& sum, const Tensor& centered_sum,
                            const Tensor& counts) {
  const Channels channels(input);
  const Tensor total = counts.sum();
  return (channels.spread(mean) - channels.values)
      .mul_(channels.spread(invstd.square() * centered_sum / total))
      .add_(grad)
      .sub_(channels.spread(sum / total))
      .mul_(channels.spread(times_weight(invstd, weight)))
      .to(input.scalar_type());
}

}  // namespace

void register_sync_batch_norm() {
  kernel_library()
      .impl("batch_norm_stats", TORCH_FN(batch_stats))
      .impl("batch_norm_gather_stats_with_counts", TORCH_FN(merge_batch_stats))
      .impl("batch_norm_elemt", TORCH_FN(normalize_batch))
      .impl("batch_norm_elemt.out", TORCH_FN(IntoOut<normalize_batch>::call))
      .impl("batch_norm_backward_reduce", TORCH_FN(sum_batch_gradients))
      .impl("batch_norm_backward_elemt", TORCH_FN(batch_input_gradient));
}

}  // namespace anypu::npu
