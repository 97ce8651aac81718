// Products of quantized factors.

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/products.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

// A float32 weight is what npu_convert_weight_to_int4pack makes of float4.
std::optional<int64_t> weight_code(const Tensor& weight, std::optional<int64_t> given) {
  return given || weight.scalar_type() != at::kFloat ? given : find_dtype("float4_e2m1fn_x2")->code;
}

// Whether the matrices that begin at these dimensions are both transposed views, or neither.
bool lie_alike(const Tensor& factor, const Tensor& scale, bool has_pairs) {
  const int64_t factor_dim = factor.dim() - 2,
                scale_dim = scale.dim() - (has_pairs && scale.dim() > 2 ? 3 : 2);
  const auto is_single = [](const Tensor& t, int64_t dim) {
    return t.sym_size(dim) == 1 && t.sym_size(dim + 1) == 1;
  };
  const auto is_turned = [](const Tensor& t, int64_t dim) {
    return t.sym_stride(dim + 1) == t.sym_stride(dim) * t.sym_size(dim);
  };
  return is_single(factor, factor_dim) || is_single(scale, scale_dim) ||
         is_turned(factor, factor_dim) == is_turned(scale, scale_dim);
}

struct QuantMatmul {
  explicit QuantMatmul(const NpuQuantMatmul& a)
      : x(Factor::kLeft, "x1", a.x1, a.x1_dtype),
        weight(Factor::kRight, "x2", a.x2, weight_code(a.x2, a.x2_dtype)),
        result(codes::named("output_dtype", a.output_dtype,
                            x.is_integer() ? "int8|float16|bfloat16|int32" : "float16|bfloat16|float32")),
        is_split(products::is_split_product(x, weight)),
        shifts_weight(weight.dtype().name == "int4" && !is_split && a.scale.dim() == 2) {
    auto [x_blocks, weight_blocks] = products::blocks_of(a.group_sizes);
    // The groups of int4 are the weight's alone.
    if (weight.dtype().name == "int4") x_blocks = {};
    x.scale_by("pertoken_scale", a.pertoken_scale, a.pertoken_scale_dtype, x_blocks);
    weight.scale_by("scale", a.scale, a.scale_dtype, weight_blocks);
    if (shifts_weight) weight.shift_by("offset", a.offset, -1);
  }

  Factor x, weight;
  const Dtype& result;
  // The offset is that of the split product, or else that of the weight's groups, or else that of the result.
  bool is_split, shifts_weight;
};

void check_quant_matmul_dtypes(const NpuQuantMatmul& a, const QuantMatmul& matmul) {
  const at::ScalarType result = matmul.result.torch, scale = a.scale.scalar_type();
  const bool is_integer = result == at::kChar || result == at::kInt, has_token_scales = matmul.x.has_scale();
  ANYPU_EXPECT_OR(kType, a.output_dtype || matmul.x.is_integer(),
                  "factors that are floats need an output_dtype");
  ANYPU_EXPECT_OR(
      kType, !has_token_scales || matmul.x.has_exponents() || a.pertoken_scale.scalar_type() == at::kFloat,
      "pertoken_scale must be float32");
  ANYPU_EXPECT_OR(kType, matmul.x.has_exponents() == matmul.weight.has_exponents(),
                  "scale and pertoken_scale must both hold exponents, or neither");
  ANYPU_EXPECT_OR(kType, !is_integer || !has_token_scales, "a result of integers takes no pertoken_scale");
  ANYPU_EXPECT_OR(kType, scale != at::kBFloat16 || result == at::kBFloat16 || result == at::kInt,
                  "a scale of bfloat16 needs a result of bfloat16 or int32");
  ANYPU_EXPECT_OR(kType, result != at::kInt || !matmul.weight.has_packed_scale(),
                  "a result of int32 needs a scale of float32 or bfloat16");
  if (!a.bias.defined() || a.bias.scalar_type() == at::kInt || !matmul.x.is_integer()) return;
  ANYPU_EXPECT_OR(kType, result == at::kBFloat16 || has_token_scales,
                  "bias must be int32, unless the result is bfloat16 or there is a pertoken_scale");
  ANYPU_EXPECT_OR(kType, a.bias.scalar_type() == at::kFloat || a.bias.scalar_type() == result,
                  "bias must be int32, float32 or of the result's dtype");
}

void check_result_scales(const NpuQuantMatmul& a, const QuantMatmul& matmul) {
  ANYPU_EXPECT_OR(
      kType,
      matmul.x.dtype().name == "float8_e4m3fn" && matmul.weight.dtype().name == "float4_e2m1fn_x2" &&
          a.scale.element_size() == 2 && a.scale.scalar_type() == matmul.result.torch,
      "y_scale is for float8_e4m3fn by float4_e2m1fn_x2, with a scale and a result of one half precision");
  ANYPU_EXPECT(!matmul.x.has_scale() && !a.bias.defined() && a.x1.dim() == 2 && a.x2.dim() == 2,
               "y_scale is for two matrices, without pertoken_scale and bias");
  expect_shape("scale", a.scale, {{(matmul.weight.inner() + 31) / 32, matmul.weight.outer()}});
  expect_shape("y_scale", a.y_scale, {{1, matmul.weight.outer()}});
}

// The kernel multiplies in float8, so it rounds the scaled weight to that.
Tensor product_with_result_scales(const NpuQuantMatmul& a, const QuantMatmul& matmul) {
  Tensor weight = matmul.weight.panel(0, matmul.weight.inner().expect_int());
  if (const Tensor scales = matmul.weight.outer_scales(); scales.defined()) weight = weight * scales;
  const Tensor rounded = codes::encode(weight.to(a.scale.scalar_type()), matmul.x.dtype());
  return products::multiply(matmul.x,
                            Factor(Factor::kRight, "x2", rounded.t()).scale_by("y_scale", a.y_scale), {});
}

Outputs prepare_quant_matmul(const NpuQuantMatmul& a) {
  const QuantMatmul matmul(a);
  const c10::SymDimVector shape = products::shape_of(matmul.x, matmul.weight), row{shape.back()};
  ANYPU_EXPECT(shape.size() <= 6, "the factors can have at most 6 dimensions, but have ", shape.size());
  check_quant_matmul_dtypes(a, matmul);
  if (a.y_scale.defined()) check_result_scales(a, matmul);
  expect_shape("bias", a.bias,
               {row, {1, row[0]}, shape.size() == 3 ? c10::SymDimVector{shape[0], 1, row[0]} : row});
  if (matmul.is_split) {
    ANYPU_EXPECT(a.offset.defined() && matmul.x.has_scale() && !a.bias.defined(),
                 "int8 by int4 needs offset and pertoken_scale, and takes no bias");
    expect_shape("offset", a.offset, {row});
  } else if (a.offset.defined() && !matmul.shifts_weight) {
    ANYPU_EXPECT(matmul.result.torch == at::kChar && a.scale.dim() == 1, "offset is for a result of int8");
    expect_shape("offset", a.offset, {row, {1}});
  }
  if (!matmul.x.has_scale()) return {codes::output(shape, matmul.result)};
  if (a.pertoken_scale.dim() < 2 && matmul.x.is_integer())
    expect_shape("pertoken_scale", a.pertoken_scale, {{matmul.x.outer()}});
  const bool pairs = matmul.x.has_exponents();
  const bool has_matrices = pairs || (a.pertoken_scale.dim() == a.x1.dim() && a.scale.dim() == a.x2.dim());
  ANYPU_EXPECT(!has_matrices || matmul.is_split || a.x2.scalar_type() == at::kFloat ||
                   (lie_alike(a.x1, a.pertoken_scale, pairs) && lie_alike(a.x2, a.scale, pairs)),
               "a factor and its scales must both be transposed views, or neither");
  return {codes::output(shape, matmul.result)};
}

Tensors quant_matmul(const NpuQuantMatmul& a) {
  QuantMatmul matmul(a);
  if (a.y_scale.defined()) return {product_with_result_scales(a, matmul)};
  const at::ScalarType result = matmul.result.torch;
  // The vendor's wrapper packs such a scale, which drops its last 13 bits.
  const bool is_packed = a.scale.scalar_type() == at::kFloat && !matmul.x.has_scale() && result != at::kInt &&
                         (result != at::kBFloat16 || !matmul.x.is_integer());
  if (!matmul.shifts_weight && (is_packed || (result == at::kChar && a.offset.defined()))) {
    const Tensor scale = codes::decode(a.scale, codes::held_by("scale", a.scale));
    matmul.weight.scale_by("scale", codes::pack_scale(scale, a.offset, /*rounds=*/false));
  }
  const Tensor product =
      products::multiply(matmul.x, matmul.weight, matmul.is_split ? a.offset : a.bias, result);
  return {codes::encode(product, matmul.result)};
}

const Define<NpuQuantMatmul> kQuantMatmul({
    .contract = "offset: float32|float16, bias: int32|float, y_scale: int64|uint64",
    .prepare = prepare_quant_matmul,
    .facts = [](const auto& a) -> Facts { return {{"is_integer", fact(QuantMatmul(a).x.is_integer())}}; },
    .reference = quant_matmul,
});

Factor weight_of(const NpuWeightQuantBatchmatmul& a) {
  Factor weight(Factor::kRight, "weight", a.weight, weight_code(a.weight, a.weight_dtype));
  const int64_t group = a.antiquant_group_size;
  ANYPU_EXPECT(group == 0 || (group > 0 && group % 32 == 0 && weight.inner() > group),
               "antiquant_group_size must be 0, or a multiple of 32 below ", weight.inner(), ", but is ",
               group);
  if (group == 0)
    expect_shape("antiquant_scale", a.antiquant_scale, {{1}, {1, 1}, {weight.outer()}, {1, weight.outer()}});
  return weight.scale_by("antiquant_scale", a.antiquant_scale, {}, {.inner = group})
      .shift_by("antiquant_offset", a.antiquant_offset);
}

const Define<NpuWeightQuantBatchmatmul> kWeightQuantBatchmatmul({
    .contract = R"(
        x: float16|bfloat16, antiquant_scale: x|int64|uint8|float8_e8m0fnu, antiquant_offset: x|int32,
        quant_scale: float32|int64[+scales], quant_offset: float32[*scales], bias: x|float32, inner_precise = 0|1)",
    .prepare = [](const auto& a) -> Outputs {
      const c10::SymDimVector shape = products::shape_of(Factor(Factor::kLeft, "x", a.x), weight_of(a));
      const c10::SymInt& columns = shape.back();
      ANYPU_EXPECT(a.quant_scale.defined() || !a.quant_offset.defined(), "quant_offset needs quant_scale");
      expect_shape("bias", a.bias, {{columns}, {1, columns}});
      expect_shape("quant_scale", a.quant_scale, {{columns}, {1, columns}, {1}, {1, 1}});
      return {Output::tensor(shape, a.quant_scale.defined() ? at::kChar : a.x.scalar_type())};
    },
    .reference = [](const auto& a) -> Tensors {
      const Tensor product = products::multiply(Factor(Factor::kLeft, "x", a.x), weight_of(a), {});
      if (a.bias.defined()) product.add_(a.bias);
      if (!a.quant_scale.defined()) return {product};
      const Tensor packed = a.quant_scale.is_floating_point()
                                ? codes::pack_scale(a.quant_scale, a.quant_offset, /*rounds=*/false)
                                : a.quant_scale;
      return {quantization::by_scale(product, codes::decode(packed, *find_dtype("int64")),
                                     codes::offset_in(packed),
                                     /*divides=*/false, *find_dtype("int8"))};
    },
});

bool is_order(c10::IntArrayRef given, c10::IntArrayRef order) { return given.empty() || given == order; }

const Dtype& target_of(const NpuTransposeQuantBatchmatmul& a) {
  return codes::named("dtype", a.dtype, "float16|bfloat16|hifloat8");
}

Outputs prepare_transposed_matmul(const NpuTransposeQuantBatchmatmul& a) {
  const bool is_turned = !is_order(a.perm_x2, {0, 1, 2});
  ANYPU_EXPECT(is_order(a.perm_x1, {1, 0, 2}) && is_order(a.perm_y, {1, 0, 2}) &&
                   (!is_turned || is_order(a.perm_x2, {0, 2, 1})),
               "perm_x1 and perm_y must be [1, 0, 2], and perm_x2 [0, 1, 2] or [0, 2, 1]");
  const c10::SymInt rows = a.x1.sym_size(0), batch = a.x1.sym_size(1), inner = a.x1.sym_size(2);
  const c10::SymInt columns = a.x2.sym_size(is_turned ? 1 : 2), pairs = (inner + 63) / 64;
  const auto like_x2 = [&](const c10::SymInt& along_inner) {
    return is_turned ? c10::SymDimVector{batch, columns, along_inner}
                     : c10::SymDimVector{batch, along_inner, columns};
  };
  expect_shape("x2", a.x2, {like_x2(inner)});
  for (const Dtype* dtype :
       {&codes::held_by("x1", a.x1, a.x1_dtype), &codes::held_by("x2", a.x2, a.x2_dtype)})
    codes::named("each factor", dtype->code, "float8_e4m3fn|float8_e5m2|hifloat8");
  const bool has_exponents = a.x2_scale.element_size() == 1;
  ANYPU_EXPECT_OR(kType, has_exponents == (a.x1_scale.defined() && a.x1_scale.element_size() == 1),
                  "x1_scale and x2_scale must both hold exponents, or neither");
  if (has_exponents) {
    c10::SymDimVector scales = like_x2(pairs);
    scales.emplace_back(2);
    expect_shape("x1_scale", a.x1_scale, {{rows, batch, pairs, 2}});
    expect_shape("x2_scale", a.x2_scale, {scales});
    const auto [x_blocks, weight_blocks] = products::blocks_of(a.group_sizes);
    ANYPU_EXPECT(
        x_blocks.outer <= 1 && weight_blocks.outer <= 1 && (x_blocks.inner == 0 || x_blocks.inner == 32),
        "group_sizes must be [1, 1, 32], or have 0 in places");
  } else {
    expect_shape("x1_scale", a.x1_scale, {{rows}, {1}});
    expect_shape("x2_scale", a.x2_scale, {{columns}});
  }
  return {codes::output({rows, batch, columns}, target_of(a))};
}

const Define<NpuTransposeQuantBatchmatmul> kTransposeQuantBatchmatmul({
    .contract = R"(
        x1: any[rows, batch, inner], x2: any[batch, first, second], x2_scale = given,
        x1_scale: float32|int64|float8_e8m0fnu, x2_scale: float32|int64|float8_e8m0fnu,
        batch_split_factor = 1|None, unsupported('the manual rules it out': bias))",
    .prepare = prepare_transposed_matmul,
    .reference = [](const auto& a) -> Tensors {
      const bool is_turned = !is_order(a.perm_x2, {0, 1, 2}), has_exponents = a.x2_scale.dim() > 1;
      Factor x(Factor::kLeft, "x1", a.x1.transpose(0, 1), a.x1_dtype);
      Factor weight(Factor::kRight, "x2", is_turned ? a.x2.mT() : a.x2, a.x2_dtype);
      x.scale_by("x1_scale", has_exponents ? a.x1_scale.transpose(0, 1) : a.x1_scale);
      weight.scale_by("x2_scale", has_exponents && is_turned ? a.x2_scale.transpose(1, 2) : a.x2_scale);
      return {codes::encode(products::multiply(x, weight, {}).transpose(0, 1), target_of(a))};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
