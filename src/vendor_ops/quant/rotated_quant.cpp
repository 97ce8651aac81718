// Quantizing values that are first rotated, which spreads their outliers.

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

// int32 is the dtype of the tensor that holds int4.
const Dtype& target_of(const NpuKroneckerQuant& a) {
  const Dtype& dtype = codes::named("dst_dtype", a.dst_dtype, "int32|int4|float4_e2m1fn_x2");
  return dtype.torch == at::kInt ? *find_dtype("int4") : dtype;
}

quantization::Microscaling microscaling_of(const NpuKroneckerQuant& a) {
  const double top = a.dst_type_max.value_or(0);
  return {target_of(a), "rint", top == 0 ? 0 : 2, top};
}

Outputs prepare_kronecker_quant(const NpuKroneckerQuant& a) {
  const double clip = a.clip_ratio.value_or(1);
  const c10::SymInt tokens = a.x.sym_size(0), rows = a.x.sym_size(1), columns = a.x.sym_size(2);
  ANYPU_EXPECT(clip > 0 && clip <= 1, "clip_ratio must be above 0 and at most 1, but is ", clip);
  ANYPU_EXPECT(tokens <= 262144 && rows <= 256 && columns <= 256,
               "x can be at most [262144, 256, 256], but is ", a.x.sym_sizes());
  ANYPU_EXPECT(a.dst_type_max.value_or(0) == 0 || target_of(a).name != "int4", "dst_type_max is for float4");
  const Output values = codes::output(a.x.sym_sizes(), target_of(a));
  if (target_of(a).name == "int4") return {values, Output::tensor({tokens}, at::kFloat)};
  return {codes::output({tokens, rows * columns}, target_of(a)),
          microscaling_of(a).scales_of({tokens, rows * columns}, at::kFloat8_e8m0fnu)};
}

const Define<NpuKroneckerQuant> kKroneckerQuant({
    .contract = R"(x: float16|bfloat16[tokens, rows, columns], kronecker_p1: x[rows, rows],
                   kronecker_p2: x[columns, columns])",
    .prepare = prepare_kronecker_quant,
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(target_of(a).name)}}; },
    .compute =
        [](const auto& a, Results out) {
          const Dtype& dtype = target_of(a);
          const Tensor turned =
              as_float(a.kronecker_p1).matmul(as_float(a.x).matmul(as_float(a.kronecker_p2))).flatten(1);
          const auto [values, scales] =
              dtype.name == "int4"
                  ? quantization::by_rows(turned, dtype, codes::largest(dtype) / a.clip_ratio.value_or(1))
                  : microscaling_of(a)(turned);
          out[0].flatten(1).copy_(values);
          codes::as_plain(out[1]).copy_(scales);
        },
});

const Dtype& target_of(const NpuRotateQuant& a) {
  return codes::named("dst_dtype", a.dst_dtype, "int8|int4|float4_e2m1fn_x2|float8_e5m2|float8_e4m3fn");
}

quantization::Microscaling microscaling_of(const NpuRotateQuant& a) {
  return {target_of(a), a.round_mode.value_or("rint"), a.scale_alg.value_or(0), a.dst_type_max.value_or(0)};
}

Outputs prepare_rotate_quant(const NpuRotateQuant& a) {
  const c10::SymInt width = a.x.sym_size(-1), block = a.rotation.sym_size(-1);
  const int64_t axis = a.axis.value_or(-1);
  ANYPU_EXPECT(axis == -1 || axis == a.x.dim() - 1, "axis must be the last, but is ", axis);
  ANYPU_EXPECT(block > 0 && width % block == 0, "the rotation's ", block, " rows must divide the width ",
               width);
  expect_shape("rotation", a.rotation, {{block, block}, {width / block, block, block}});
  const Output values = codes::output(a.x.sym_sizes(), target_of(a));
  if (!target_of(a).name.starts_with("int"))
    return {values, microscaling_of(a).scales_of(a.x.sym_sizes(), at::kFloat8_e8m0fnu)};
  ANYPU_EXPECT(a.x.dim() == 2 && a.rotation.dim() == 2 && !a.alpha.defined() && a.scale_alg.value_or(0) == 0,
               "a result of integers needs two matrices, and takes neither alpha nor scale_alg");
  return {values, Output::tensor({a.x.sym_size(0)}, at::kFloat)};
}

void rotate_and_quantize(const NpuRotateQuant& a, Results out) {
  const Dtype& dtype = target_of(a);
  const int64_t block = a.rotation.size(-1);
  const Tensor blocks = as_float(a.x).unsqueeze(0).flatten(0, -2).unflatten(1, {a.x.size(-1) / block, block});
  Tensor turned = blocks.transpose(0, 1).matmul(as_float(a.rotation)).transpose(0, 1).flatten(1);
  if (const double alpha = a.alpha.defined() ? a.alpha.item<double>() : 0; alpha > 0 && alpha < 1) {
    const quantization::BlockScaling runs{dtype, 1, 32};
    const Tensor limits = runs.spread(runs.peaks(turned) * alpha, turned);
    turned = turned.clamp(-limits, limits);
  }
  const auto [values, scales] =
      dtype.name.starts_with("int") ? quantization::by_rows(turned, dtype) : microscaling_of(a)(turned);
  out[0].copy_(values.reshape_as(out[0]));
  codes::as_plain(out[1]).copy_(scales.reshape_as(out[1]));
}

const Define<NpuRotateQuant> kRotateQuant({
    .contract = R"(x: float16|bfloat16[*rows, width], rotation: x[+others, block], alpha: bfloat16[1],
                   transpose_y = False|None)",
    .prepare = prepare_rotate_quant,
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(target_of(a).name)}}; },
    .compute = rotate_and_quantize,
});

}  // namespace
}  // namespace anypu::vendor_ops
