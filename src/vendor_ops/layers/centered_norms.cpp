// Norms that subtract the mean: over a layer's width, or over groups of channels.

#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/silu_backward.h>

#include "npu/handles.h"
#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

// Over the last dimensions, which have the shape `width`. The statistics keep them as ones.
struct Centered {
  Centered(const Tensor& input, c10::IntArrayRef width, double epsilon) {
    std::tie(normed, mean, rstd) = at::native_layer_norm(as_float(input), width, {}, {}, epsilon);
  }
  Tensor normed, mean, rstd;
};

// From the gradient of the normed values to that of the input. `rstd` says which dimensions were reduced.
Tensor through_centering(const Tensor& grad, const Tensor& normed, const Tensor& rstd) {
  const int64_t count = rstd.numel() == 0 ? 1 : grad.numel() / rstd.numel();
  return (grad -
          (grad.sum_to_size(rstd.sizes()) + normed * (grad * normed).sum_to_size(rstd.sizes())) / count) *
         rstd;
}

// Those of the input, of gamma and of beta.
Tensors layer_norm_gradients(const Tensor& dy, const Tensor& x, const Tensor& gamma, Tensor mean,
                             Tensor rstd) {
  for (Tensor* statistic : {&mean, &rstd}) {
    while (statistic->dim() < x.dim()) *statistic = statistic->unsqueeze(-1);
  }
  const Tensor normed = (x - mean) * rstd;
  return {through_centering(dy * gamma, normed, rstd), (dy * normed).sum_to_size(gamma.sizes()),
          dy.sum_to_size(gamma.sizes())};
}

const Define<NpuAddLayerNorm> kAddLayerNorm({
    .contract = "gamma: float[+width], beta: like(gamma), x1: float[*rows, *width], x2: float[shape(x1)]",
    .prepare = [](const auto& a) -> Outputs {
      const at::ScalarType type = a.x1.scalar_type() == a.x2.scalar_type() ? a.x1.scalar_type() : at::kFloat;
      const Output values = Output::tensor(a.x1.sym_sizes(), type);
      Output statistic = Output::tensor(a.x1.sym_sizes().slice(0, a.x1.dim() - a.gamma.dim()), at::kFloat);
      statistic.shape.emplace_back(1);
      return {values, statistic, statistic, values};
    },
    .compute =
        [](const auto& a, Results out) {
          const Tensor sum = as_float(a.x1) + a.x2;
          const Centered x(sum, a.gamma.sizes(), a.epsilon);
          out[0].copy_(x.normed.mul_(a.gamma).add_(a.beta));
          out[1].copy_(x.mean.view(out[1].sizes()));
          out[2].copy_(x.rstd.view(out[2].sizes()));
          out[3].copy_(sum);
        },
    .gradient =
        R"(npu_add_layer_norm_backward(dy_opt=grad[0], dsum_opt=grad[3], mean=result[1], rstd=result[2])
                   -> x1, x2, gamma, beta)",
});

const Define<NpuAddLayerNormBackward> kAddLayerNormBackward({
    .contract =
        R"(gamma: float[+width], x1: float[*rows, *width], x2: float[shape(x1)], dy_opt: float[shape(x1)],
                   dsum_opt: float[shape(x1)], mean: float32[*rows, 1], rstd: like(mean), split(rows)
                   -> like(x1), like(x1), float32[*width], float32[*width])",
    .reference = [](const auto& a) -> Tensors {
      const Tensor sum = as_float(a.x1) + a.x2;
      const Tensor dy = a.dy_opt.defined() ? as_float(a.dy_opt) : sum.new_zeros(sum.sizes());
      const Tensors grads = layer_norm_gradients(dy, sum, a.gamma, a.mean, a.rstd);
      if (a.dsum_opt.defined()) grads[0].add_(a.dsum_opt);
      return {grads[0], grads[0], grads[1], grads[2]};
    },
});

const Define<NpuDeepNorm> kDeepNorm({
    .contract = R"(gamma: float[+width], beta: like(gamma), x: gamma[*rows, *width], gx: like(x), split(rows)
                   -> float32[*rows, ones(width)], float32[*rows, ones(width)], like(x))",
    .reference = [](const auto& a) -> Tensors {
      const Centered x(as_float(a.gx).add(a.x, a.alpha), a.gamma.sizes(), a.epsilon);
      return {x.mean, x.rstd, x.normed.mul_(a.gamma).add_(a.beta)};
    },
    .gradient = "npu_deep_norm_backward(dy=grad[2], mean=result[0], rstd=result[1]) -> x, gx, beta, gamma",
});

const Define<NpuDeepNormBackward> kDeepNormBackward({
    .contract = R"(gamma: float[+width], x: gamma[*rows, *width], gx: like(x), dy: like(x),
                   mean: float32[*rows, ones(width)], rstd: like(mean), split(rows)
                   -> like(x), like(x), float32[*width], float32[*width])",
    .reference = [](const auto& a) -> Tensors {
      const Tensors grads =
          layer_norm_gradients(as_float(a.dy), as_float(a.gx).add(a.x, a.alpha), a.gamma, a.mean, a.rstd);
      return {grads[0] * a.alpha, grads[0], grads[2], grads[1]};
    },
});

const Define<NpuLayerNormEval> kLayerNormForInference({
    .contract = "input: float[+all], weight: float, bias: float -> like(input)",
    .check =
        [](const NpuLayerNormEval& a, Sizes&) {
          const int64_t first = a.input.dim() - std::ssize(a.normalized_shape);
          ANYPU_EXPECT(first >= 0 && !a.normalized_shape.empty(), "normalized_shape must have 1 to ",
                       a.input.dim(), " entries");
          const c10::SymInt count = c10::multiply_integers(a.input.sym_sizes().slice(first));
          ANYPU_EXPECT((!a.weight.defined() || a.weight.sym_numel() == count) &&
                           (!a.bias.defined() || a.bias.sym_numel() == count),
                       "weight and bias must have ", count, " elements");
        },
    .splits =
        [](const NpuLayerNormEval& a) {
          Splits splits;
          for (int64_t dim = 0; dim < a.input.dim() - std::ssize(a.normalized_shape); ++dim)
            splits.push_back({{{"input", dim}}, {dim}});
          return splits;
        },
    .reference = [](const NpuLayerNormEval& a) -> Tensors {
      const c10::IntArrayRef width = a.input.sizes().slice(a.input.dim() - a.normalized_shape.size());
      const Tensor y = Centered(a.input, width, a.eps).normed;
      if (a.weight.defined()) y.mul_(a.weight.reshape(width));
      if (a.bias.defined()) y.add_(a.bias.reshape(width));
      return {y};
    },
});

// As [batch, groups, channels of a group, positions].
Tensor by_channel_groups(const Tensor& input, int64_t groups) {
  return as_float(input).reshape(
      {input.size(0), groups, input.size(1) / groups, c10::multiply_integers(input.sizes().slice(2))});
}

Tensor for_channel_groups(const Tensor& values, int64_t groups) {
  return values.reshape({groups, values.size(0) / groups, 1});
}

void check_channel_groups(const Tensor& input, int64_t groups) {
  ANYPU_EXPECT(groups > 0 && input.sym_size(1) % groups == 0, "the ", input.sym_size(1),
               " channels do not form ", groups, " groups");
}

Tensors group_norm_swish(const Tensor& input, const Tensor& weight, const Tensor& bias, int64_t groups,
                         double epsilon, double slope) {
  const Tensor grouped = by_channel_groups(input, groups);
  const Centered x(grouped, grouped.sizes().slice(2), epsilon);
  if (weight.defined()) x.normed.mul_(for_channel_groups(weight, groups));
  if (bias.defined()) x.normed.add_(for_channel_groups(bias, groups));
  return {(x.normed * slope).sigmoid_().mul_(x.normed).view(input.sizes()), x.mean.flatten(1),
          x.rstd.flatten(1)};
}

const Define<NpuGroupNormSilu> kGroupNormSilu({
    .contract = "input: float[batch, channels, *positions], weight: input|float32[channels], bias: "
                "input|float32[channels]",
    .prepare = [](const NpuGroupNormSilu& a) -> Outputs {
      check_channel_groups(a.input, a.group);
      const Tensor& affine = a.weight.defined() ? a.weight : a.bias;
      const Tensor& model = npu::chip().series == "950" && affine.defined() ? affine : a.input;
      const Output statistic = Output::tensor({a.input.sym_size(0), a.group}, model.scalar_type());
      return {Output::like(a.input), statistic, statistic};
    },
    .reference = [](const auto& a) { return group_norm_swish(a.input, a.weight, a.bias, a.group, a.eps, 1); },
});

const Define<NpuGroupNormSwish> kGroupNormSwish({
    .contract =
        R"(input: float[batch, channels, *positions], weight: input|float32[channels], bias: like(weight),
                   split(batch) -> like(input), weight[batch, num_groups], weight[batch, num_groups])",
    .check = [](const auto& a, Sizes&) { check_channel_groups(a.input, a.num_groups); },
    .reference =
        [](const auto& a) {
          return group_norm_swish(a.input, a.weight, a.bias, a.num_groups, a.eps.value_or(1e-5),
                                  a.swish_scale.value_or(1));
        },
    .gradient = "grad[0], input, weight, bias, result[1], result[2] -> input, weight, bias",
    .backward =
        [](const NpuGroupNormSwish& a, const Values& results, const Values& grads) {
          return a.call.call("npu::npu_group_norm_swish_grad",
                             {{"grad", grads[0]},
                              {"mean", results[1]},
                              {"rstd", results[2]},
                              {"grad_input_mask", c10::List<bool>({true, true, true})}});
        },
});

// It computes all three, whatever the mask says.
const Define<NpuGroupNormSwishGrad> kGroupNormSwishGrad({
    .contract =
        R"(input: float[batch, channels, *positions], grad: like(input), weight: input|float32[channels],
                   bias: like(weight), mean: weight[batch, num_groups], rstd: like(mean)
                   -> like(input), like(weight), like(bias))",
    .check = [](const auto& a, Sizes&) { check_channel_groups(a.input, a.num_groups); },
    .reference = [](const NpuGroupNormSwishGrad& a) -> Tensors {
      const auto for_groups = [](const Tensor& statistic) {
        return as_float(statistic).unsqueeze(2).unsqueeze(3);
      };
      const Tensor rstd = for_groups(a.rstd), weight = for_channel_groups(a.weight, a.num_groups);
      const Tensor normed = (by_channel_groups(a.input, a.num_groups) - for_groups(a.mean)) * rstd;
      const Tensor before_swish = normed * weight + for_channel_groups(a.bias, a.num_groups);
      const Tensor dy = at::silu_backward(by_channel_groups(a.grad, a.num_groups),
                                          before_swish * a.swish_scale.value_or(1));
      return {through_centering(dy * weight, normed, rstd).reshape(a.input.sizes()),
              (dy * normed).sum_to_size(weight.sizes()).flatten(), dy.sum_to_size(weight.sizes()).flatten()};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
