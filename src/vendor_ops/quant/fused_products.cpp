// Products with one more step: a sum, an activation or a second level of scales.

#include <ATen/ExpandUtils.h>

#include "npu/device/formats.h"
#include "npu/rules/compile_mode.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/gates.h"
#include "vendor_ops/cores/products.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

template <typename Arguments>
std::pair<Factor, Factor> added_factors(const Arguments& a) {
  const auto [x_blocks, weight_blocks] = products::blocks_of(a.group_sizes);
  return {Factor(Factor::kLeft, "x1", a.x1, a.x1_dtype)
              .scale_by("x1_scale", a.x1_scale, a.x1_scale_dtype, x_blocks),
          Factor(Factor::kRight, "x2", a.x2, a.x2_dtype)
              .scale_by("x2_scale", a.x2_scale, a.x2_scale_dtype, weight_blocks)};
}

template <typename Arguments>
void check_added_product(const Arguments& a, Sizes& /*sizes*/) {
  const auto [x, weight] = added_factors(a);
  for (const Factor& factor : {x, weight})
    codes::named(factor.name(), factor.dtype().code, "float8_e4m3fn|float8_e5m2|hifloat8");
  ANYPU_EXPECT_OR(kType, x.has_exponents() == weight.has_exponents(),
                  "x1_scale and x2_scale must both hold exponents, or neither");
}

template <typename Arguments>
Tensor added_product(const Arguments& a) {
  const auto [x, weight] = added_factors(a);
  return products::multiply(x, weight, {}).add_(a.input);
}

#define ANYPU_ADDED_PRODUCT_CONTRACT \
  "x1: any[rows, inner], x2: any[inner, columns], input: float32[rows, columns]"

const Define<NpuAddQuantMatmul> kAddQuantMatmul({
    .contract = ANYPU_ADDED_PRODUCT_CONTRACT "-> like(input)",
    .check = check_added_product<NpuAddQuantMatmul>,
    .reference = [](const auto& a) -> Tensors { return {added_product(a)}; },
});

const Define<NpuAddQuantMatmulInPlace> kAddQuantMatmulInPlace({
    .contract = ANYPU_ADDED_PRODUCT_CONTRACT,
    .check = check_added_product<NpuAddQuantMatmulInPlace>,
    .compute = [](const auto& a, Results) { a.input.copy_(added_product(a)); },
});

std::pair<Factor, Factor> factors_of(const NpuQuantMatmulGelu& a) {
  return {Factor(Factor::kLeft, "x1", a.x1).scale_by("x1_scale", a.x1_scale),
          Factor(Factor::kRight, "x2", a.x2).scale_by("x2_scale", a.x2_scale)};
}

const Define<NpuQuantMatmulGelu> kQuantMatmulGelu({
    .contract = R"(x1: int8|int32, x2: x1, x1_scale: float32[rows], x2_scale: float32|bfloat16[scales],
                   bias: int32|float, approximate = 'gelu_erf'|'gelu_tanh'|None)",
    .prepare = [](const auto& a) -> Outputs {
      const auto [x, weight] = factors_of(a);
      const c10::SymDimVector shape = products::shape_of(x, weight), row{shape.back()};
      ANYPU_EXPECT(shape.size() <= 6, "the factors can have at most 6 dimensions, but have ", shape.size());
      expect_shape("x1_scale", a.x1_scale, {{x.outer()}});
      expect_shape("bias", a.bias, {row, shape.size() == 3 ? c10::SymDimVector{shape[0], 1, row[0]} : row});
      const bool is_bfloat16 = a.x2_scale.scalar_type() == at::kBFloat16 ||
                               (a.bias.defined() && a.bias.scalar_type() == at::kBFloat16);
      return {Output::tensor(shape, is_bfloat16 ? at::kBFloat16 : at::kHalf)};
    },
    .reference = [](const auto& a) -> Tensors {
      const auto [x, weight] = factors_of(a);
      return {activated(products::multiply(x, weight, a.bias), a.approximate == "gelu_tanh"
                                                                   ? FusedActivation::kTanhGelu
                                                                   : FusedActivation::kErfGelu)};
    },
});

Facts tiling_of_weight(const Tensor& weight) {
  return {{"weight_is_plain", fact(!is_abstract(weight) && !npu::private_format_of(weight))}};
}

const Define<NpuQuantMatmulReduceSum> kQuantMatmulReduceSum({
    .contract =
        R"(x1: int8[batch, rows, inner], x2: int8[batch, inner, columns], x1_scale = given, x2_scale = given,
                   x1_scale: float32[batch, rows], x2_scale: bfloat16[columns] -> bfloat16[rows, columns])",
    .facts = [](const auto& a) { return tiling_of_weight(a.x2); },
    .reference = [](const auto& a) -> Tensors {
      const Tensor sums =
          products::multiply(Factor(Factor::kLeft, "x1", a.x1), Factor(Factor::kRight, "x2", a.x2), {});
      return {sums.mul_(a.x1_scale.unsqueeze(2)).sum(0).mul_(a.x2_scale)};
    },
});

// Both factors have the inner dimension last.
const Define<NpuDualLevelQuantMatmul> kDualLevelQuantMatmul({
    .contract = R"(
        x1: uint8|int8[rows, bytes], x2: uint8|int8[columns, bytes], x1_level0_scale: float32[rows, blocks],
        x2_level0_scale: float32[blocks, columns], x1_level1_scale: uint8|int8|float8_e8m0fnu[rows, pairs, 2],
        x2_level1_scale: uint8|int8|float8_e8m0fnu[columns, pairs, 2], bias: float32[columns],
        output_dtype: bfloat16|float16 -> output_dtype[rows, columns])",
    .check =
        [](const auto&, Sizes& sizes) {
          const c10::SymInt inner = sizes["bytes"] * 2;
          ANYPU_EXPECT(sizes["blocks"] == (inner + 511) / 512 && sizes["pairs"] == (inner + 63) / 64,
                       "the scales must be for blocks of 512, and for pairs of blocks of 32, of ", inner,
                       " values");
        },
    .facts = [](const auto& a) { return tiling_of_weight(a.x2); },
    .reference = [](const auto& a) -> Tensors {
      const quantization::Microscaling fine(*find_dtype("float4_e2m1fn_x2"));
      const int64_t inner = 2 * a.x1.size(1);
      const auto restored = [&](const Tensor& stored, const Tensor& first, const Tensor& second) {
        return codes::decode(stored, fine.dtype) * fine.powers(second, inner) *
               quantization::over_blocks(first, 1, 512, inner);
      };
      const Tensor product = restored(a.x1, a.x1_level0_scale, a.x1_level1_scale)
                                 .mm(restored(a.x2, a.x2_level0_scale.t(), a.x2_level1_scale).t());
      return {a.bias.defined() ? product + a.bias : product};
    },
});

Outputs prepare_fused_matmul(const NpuFusedMatmul& a) {
  const c10::SymDimVector shape =
      products::shape_of(Factor(Factor::kLeft, "x1", a.x1), Factor(Factor::kRight, "x2", a.x2));
  const bool is_gelu = a.fused_op_type.starts_with("gelu"), widens = a.fused_op_type == "16cast32";
  ANYPU_EXPECT(a.x3.defined() == (a.fused_op_type == "add" || a.fused_op_type == "mul"),
               "x3 goes with 'add' and 'mul', and with nothing else");
  ANYPU_EXPECT(!a.x3.defined() || at::is_expandable_to(a.x3.sym_sizes(), c10::SymIntArrayRef(shape)),
               "x3 of shape ", a.x3.sym_sizes(), " does not fit a product of shape ",
               c10::SymIntArrayRef(shape));
  ANYPU_EXPECT(!is_gelu || !a.bias.defined(), "'", a.fused_op_type, "' takes no bias");
  ANYPU_EXPECT_OR(kType, a.x1.scalar_type() != at::kFloat || !(is_gelu || widens), "'", a.fused_op_type,
                  "' needs factors of float16 or bfloat16");
  expect_shape("bias", a.bias, {{shape.back()}, {1, shape.back()}});
  return {Output::tensor(shape, widens ? at::kFloat : a.x1.scalar_type())};
}

const Define<NpuFusedMatmul> kFusedMatmul({
    .contract = R"(x1: float, x2: x1, bias: x1|float32, x3: x1,
                   fused_op_type = ''|'16cast32'|'add'|'mul'|'relu'|'gelu_erf'|'gelu_tanh')",
    .prepare = prepare_fused_matmul,
    .reference = [](const auto& a) -> Tensors {
      using enum FusedActivation;
      const std::string_view step = a.fused_op_type;
      const Tensor product = as_float(a.x1).matmul(as_float(a.x2));
      if (a.bias.defined()) product.add_(a.bias);
      if (a.x3.defined()) {
        // Only in its compatible mode does a card keep the product in float32 for this step.
        const Tensor kept = npu::uses_compatible_impl() ? product : product.to(a.x1.scalar_type());
        return {step == "add" ? kept + a.x3 : kept * a.x3};
      }
      return {activated(product, step == "relu"        ? kRelu
                                 : step == "gelu_erf"  ? kErfGelu
                                 : step == "gelu_tanh" ? kTanhGelu
                                                       : kNone)};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
