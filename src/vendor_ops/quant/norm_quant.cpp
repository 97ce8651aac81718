// RMS norms whose results are quantized. The norm is not rounded in between.

#include <array>

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

struct Normed {
  Tensor values, rstd;
};

Normed normed(const Tensor& input, const Tensor& gamma, const Tensor& beta, double epsilon) {
  const Tensor x = as_float(input).flatten(-gamma.dim());
  const Tensor rstd = as_float(((x * x).mean(-1, /*keepdim=*/true).to(at::kDouble) + epsilon).rsqrt_());
  const Tensor values = (x * rstd).reshape(input.sizes()).mul_(gamma);
  return {beta.defined() ? values.add_(beta) : values, rstd};
}

template <typename Arguments>
Normed normed(const Tensor& input, const Arguments& a) {
  return normed(input, a.gamma, a.beta, a.epsilon);
}

// A norm of the last dimension, and given scales. The manual says that they multiply, but the kernel divides.
struct StaticNorm {
  template <typename Arguments>
  StaticNorm(const Tensor& x, const Arguments& a, double epsilon, std::optional<int64_t> code)
      : x(x),
        gamma(a.gamma),
        beta(a.beta),
        scale(a.scale),
        offset(a.offset),
        epsilon(epsilon),
        dtype(codes::named("dst_dtype", code, quantization::kDynamicDtypes)) {}

  Output output() const {
    const c10::SymInt width = x.sym_size(-1);
    expect_shape("gamma", gamma, {{width}, {1, width}});
    expect_shape("beta", beta, {{width}, {1, width}});
    expect_shape("scale", scale, {{1}, {width}});
    return codes::output(x.sym_sizes(), dtype);
  }

  // The values and the reciprocal RMS.
  Tensors results(bool divides = true) const {
    const auto [y, rstd] = normed(x, gamma.flatten(), beta.defined() ? beta.flatten() : beta, epsilon);
    return {quantization::by_scale(y, scale, offset, divides, dtype), rstd};
  }

  Tensor x, gamma, beta, scale, offset;
  double epsilon;
  const Dtype& dtype;
};

StaticNorm norm_of(const NpuRmsNormQuant& a) { return {a.x, a, a.epsilon, a.dst_dtype}; }
StaticNorm norm_of(const NpuRmsNormQuantV2& a) { return {a.x, a, a.epsilon, a.dst_dtype}; }
StaticNorm norm_of(const AtbPrivateNpuQuantRmsNorm& a) { return {a.self, a, a.eps, {}}; }

// Only an input with a gradient gets it.
Output reciprocal_rms_of(const Tensor& x) {
  Output rstd = Output::tensor(x.sym_sizes(), at::kFloat);
  rstd.shape.back() = 1;
  if (!x.requires_grad()) rstd.shape = {0};
  return rstd;
}

const Define<NpuRmsNormQuant> kRmsNormQuant({
    .contract = "x: float[*rows, width], gamma: x, beta: x, scale: x|float32[scales], offset: "
                "int8|int32|float[scales]",
    .prepare = [](const auto& a) -> Outputs { return {norm_of(a).output()}; },
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(norm_of(a).dtype.name)}}; },
    .reference = [](const auto& a) { return norm_of(a).results(); },
});

const Define<NpuRmsNormQuantV2> kRmsNormQuantV2({
    .contract = "x: float[*rows, width], gamma: x, beta: x, scale: x|float32[scales], offset: "
                "int8|int32|float[scales]",
    .prepare = [](const auto& a) -> Outputs { return {norm_of(a).output(), reciprocal_rms_of(a.x)}; },
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(norm_of(a).dtype.name)}}; },
    .reference = [](const auto& a) { return norm_of(a).results(a.div_mode); },
});

const Define<AtbPrivateNpuQuantRmsNorm> kBoostedRmsNormQuant({
    .contract =
        R"(self: float16|bfloat16[*rows, width], gamma: self, beta: self, scale: self[1], offset: int8[1],
                   output: int8[*rows, width])",
    .check = [](const auto& a, Sizes&) { norm_of(a).output(); },
    .compute = [](const auto& a, Results) { a.output.copy_(norm_of(a).results()[0]); },
});

const Dtype& target_of(const NpuAddRmsNormQuant& a) {
  return codes::named("dst_type", a.dst_type, quantization::kByteDtypes);
}

const Define<NpuAddRmsNormQuant> kAddRmsNormQuant({
    .contract = R"(
        gamma: float[+width], x1: gamma[*rows, *width], x2: like(x1), beta: like(gamma), axis = -1,
        scales1: float[broadcast(width)], zero_points1: float|int32|int8[broadcast(width)],
        scales2: float[broadcast(width)], zero_points2: float|int32[broadcast(width)])",
    .prepare = [](const auto& a) -> Outputs {
      const Output quantized = codes::output(a.x1.sym_sizes(), target_of(a));
      return {quantized, quantized, Output::like(a.x1)};
    },
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(target_of(a).name)}}; },
    .reference = [](const auto& a) -> Tensors {
      const Tensor sum = a.x1 + a.x2, y = normed(sum, a).values;
      return {quantization::by_scale(y, a.scales1, a.zero_points1, a.div_mode, target_of(a)),
              a.scales2.defined()
                  ? quantization::by_scale(y, a.scales2, a.zero_points2, a.div_mode, target_of(a))
                  : y.new_zeros(y.sizes()),
              sum};
    },
});

const Dtype& target_of(const NpuAddRmsNormDynamicQuant& a) {
  return codes::named("y_dtype", a.y_dtype, quantization::kDynamicDtypes);
}

// Which of the two quantized results a call asks for.
std::array<bool, 2> wanted_results(const NpuAddRmsNormDynamicQuant& a) {
  const bool first = a.smooth_scale1.defined(), second = a.smooth_scale2.defined();
  if (a.output_mask.isNone() || a.output_mask.toListRef().empty()) {
    ANYPU_EXPECT(first || !second, "without output_mask, smooth_scale2 needs smooth_scale1");
    return {true, second};
  }
  const auto mask = a.output_mask.toListRef();
  ANYPU_EXPECT(
      mask.size() == 2 && (mask[0].toBool() || mask[1].toBool()) && (mask[0].toBool() || !first) &&
          (mask[1].toBool() || !second),
      "output_mask must ask for at least one of the two results, and for each that has a smooth_scale");
  return {mask[0].toBool(), mask[1].toBool()};
}

const Define<NpuAddRmsNormDynamicQuant> kAddRmsNormDynamicQuant({
    .contract = R"(x1: float16|bfloat16[+rows, width], x2: like(x1), gamma: x1[width], beta: like(gamma),
                   smooth_scale1: like(gamma), smooth_scale2: like(gamma))",
    .prepare = [](const auto& a) -> Outputs {
      const auto values = [&](bool is_wanted) {
        return is_wanted ? codes::output(a.x1.sym_sizes(), target_of(a))
                         : Output::tensor({}, target_of(a).stored());
      };
      const auto scales = [&](bool is_wanted) {
        return Output::tensor(a.x1.sym_sizes().slice(0, is_wanted ? a.x1.dim() - 1 : 0), at::kFloat);
      };
      const auto [first, second] = wanted_results(a);
      return {values(first), values(second), Output::like(a.x1), scales(first), scales(second)};
    },
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(target_of(a).name)}}; },
    .reference = [](const auto& a) -> Tensors {
      const Tensor sum = a.x1 + a.x2, y = normed(sum, a).values, zero = y.new_zeros({});
      const auto quantized = [&](bool is_wanted, const Tensor& smoothing) -> quantization::Quantized {
        if (!is_wanted) return {zero, zero};
        return quantization::by_rows(smoothing.defined() ? y * smoothing : y, target_of(a));
      };
      const auto first = quantized(wanted_results(a)[0], a.smooth_scale1);
      const auto second = quantized(wanted_results(a)[1], a.smooth_scale2);
      return {first.values, second.values, sum, first.scales, second.scales};
    },
});

template <typename Arguments>
quantization::Microscaling microscaling_of_norm(const Arguments& a) {
  ANYPU_EXPECT(a.scale_alg == 0 || a.scale_alg == 1, "scale_alg must be 0 or 1, but is ", a.scale_alg);
  return {codes::named("dst_type", a.dst_type, quantization::kMicroscaledDtypes), a.round_mode, a.scale_alg};
}

// The values, the scales and the reciprocal RMS.
Outputs microscaled_norm_of(const Tensor& x, const quantization::Microscaling& scaling) {
  ANYPU_EXPECT(x.dim() <= 7, "the input can have at most 7 dimensions, but has ", x.dim());
  return {codes::output(x.sym_sizes(), scaling.dtype), scaling.scales_of(x.sym_sizes()),
          reciprocal_rms_of(x)};
}

const Define<NpuRmsNormDynamicMxQuant> kRmsNormDynamicMxQuant({
    .contract = "x: float16|bfloat16[*rows, width], gamma: x|float32[width], beta: like(gamma)",
    .prepare = [](const auto& a) { return microscaled_norm_of(a.x, microscaling_of_norm(a)); },
    .reference = [](const auto& a) -> Tensors {
      const auto [y, rstd] = normed(a.x, a);
      const auto [values, scales] = microscaling_of_norm(a)(y);
      return {values, scales, rstd};
    },
});

const Define<NpuAddRmsNormDynamicMxQuant> kAddRmsNormDynamicMxQuant({
    .contract =
        "x1: float16|bfloat16[*rows, width], x2: like(x1), gamma: x1|float32[width], beta: like(gamma)",
    .prepare =
        [](const auto& a) {
          ANYPU_EXPECT(a.x1.requires_grad() == a.x2.requires_grad(), "x1 and x2 must agree in requires_grad");
          Outputs outputs = microscaled_norm_of(a.x1, microscaling_of_norm(a));
          outputs.insert(outputs.begin() + 1, Output::like(a.x1));
          return outputs;
        },
    .reference = [](const auto& a) -> Tensors {
      const Tensor sum = a.x1 + a.x2;
      const auto [y, rstd] = normed(sum, a);
      const auto [values, scales] = microscaling_of_norm(a)(y);
      return {values, sum, scales, rstd};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
