// Quantized products by groups, with a step before or after.

#include "npu/device/formats.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/gates.h"
#include "vendor_ops/moe/inner_groups.h"
#include "vendor_ops/moe/schemas.h"

namespace anypu::vendor_ops {
namespace {

// A weight of [experts, columns / 32, rows / 16, 16, 32] is in a card's tiles. Either the program has
// rearranged it, or it is a view of matrices in FRACTAL_NZ, whose bytes here are still those of the matrices.
bool views_matrices(const Tensor& weight) { return weight.dim() == 5 && npu::private_format_of(weight); }

// The stream sees no formats, so a byte of workspace tells it which.
template <typename Arguments>
int64_t mark_view_of_matrices(const Arguments& a) {
  return views_matrices(at::TensorList(a.weight)[0]) ? 1 : 0;
}

template <typename Arguments>
Tensors weight_matrices(const Arguments& a) {
  Tensors weights = at::TensorList(a.weight).vec();
  for (Tensor& weight : weights) {
    if (weight.dim() != 5) continue;
    ANYPU_EXPECT_SUPPORTED(
        !views_matrices(weight) || (weight.is_view() && weight._base().dim() == 3),
        "a weight of 5 dimensions in FRACTAL_NZ is supported only as a view of [experts, rows, columns]");
    ANYPU_EXPECT(weight.is_contiguous(), "a weight of 5 dimensions must be contiguous");
    const bool rearranges = a.call.workspace.defined() && a.call.workspace.numel() == 0;
    weight = (rearranges ? weight.permute({0, 2, 3, 1, 4}) : weight)
                 .reshape_symint({weight.sym_size(0), weight.sym_size(2) * weight.sym_size(3),
                                  weight.sym_size(1) * weight.sym_size(4)});
  }
  return weights;
}

Facts layout_of_weight(const Tensor& weight) {
  return {{"weight_is_plain",
           fact(weight.dim() != 5 && !is_abstract(weight) && !npu::private_format_of(weight))}};
}

std::pair<Factor, GroupFactors> factors_of(const NpuGroupedMatmulSwigluQuant& a) {
  return {Factor(Factor::kLeft, "x", a.x).scale_by("x_scale", a.x_scale),
          GroupFactors("weight", weight_matrices(a)).scale_by("weight_scale", a.weight_scale)};
}

const Define<NpuGroupedMatmulSwigluQuant> kFirstGroupedMatmulSwigluQuant({
    .contract =
        R"(x: int8[rows, inner], weight: int8|int32, weight_scale: float|int64|uint64, x_scale: float32[rows],
                   group_list: int64, bias: float32, unsupported('the kernel reserves it': offset))",
    .prepare = [](const auto& a) -> Outputs {
      const auto [x, weights] = factors_of(a);
      const c10::SymDimVector shape = Gate().shape_for(products::shape_of(x, weights, a.group_list));
      ANYPU_EXPECT(weights.is_stack(), "weight must hold a matrix for each expert");
      ANYPU_EXPECT(a.bias.defined() == products::is_split_product(x, weights.all[0]),
                   "int8 by int4 needs a bias, and int8 by int8 takes none");
      expect_shape("bias", a.bias, {{weights.count(), weights.all[0].outer()}});
      return {Output::tensor(shape, at::kChar), Output::tensor({shape[0]}, at::kFloat),
              Output::tensor({}, at::kFloat)};
    },
    .facts = [](const auto& a) { return layout_of_weight(a.weight); },
    .workspace = mark_view_of_matrices<NpuGroupedMatmulSwigluQuant>,
    .reference = [](const auto& a) -> Tensors {
      const auto [x, weights] = factors_of(a);
      const RowGroups groups = read_groups("group_list", a.group_list, kTotals, a.x.size(0));
      const auto [values, scales] =
          quantization::by_rows(Gate()(products::multiply(x, weights, a.bias, groups)), *find_dtype("int8"));
      return {values, scales, scales.new_zeros({})};
    },
});

struct GatedProduct {
  explicit GatedProduct(const NpuGroupedMatmulSwigluQuantV2& a)
      : x(Factor::kLeft, "x", a.x, a.x_dtype), weights("weight", weight_matrices(a), a.weight_dtype) {
    x.scale_by("x_scale", a.x_scale, a.x_scale_dtype);
    weights.scale_by("weight_scale", a.weight_scale, a.weight_scale_dtype);
    // The manual's 0 for int8 is PyTorch's uint8.
    const auto code = a.quant_dtype == 0 ? std::nullopt : a.quant_dtype;
    dtype = &codes::named("quant_dtype", code,
                          x.has_exponents() ? quantization::kMicroscaledDtypes : quantization::kByteDtypes);
  }

  Factor x;
  GroupFactors weights;
  const Dtype* dtype;
};

// Older releases of PyTorch have none.
at::ScalarType own_dtype_of_float4() {
  for (int code = 0; code < static_cast<int>(at::ScalarType::Undefined); ++code) {
    const auto type = static_cast<at::ScalarType>(code);
    if (std::string_view(c10::toString(type)) == "Float4_e2m1fn_x2") return type;
  }
  return at::kByte;
}

Outputs prepare_gated_product(const NpuGroupedMatmulSwigluQuantV2& a) {
  const auto [x, weights, dtype] = GatedProduct(a);
  const Factor& first = weights.all[0];
  const c10::SymDimVector shape = Gate().shape_for(products::shape_of(x, weights, a.group_list));
  ANYPU_EXPECT(first.has_scale() && x.has_exponents() == first.has_exponents() &&
                   x.has_exponents() == (a.quant_mode == 2),
               "quant_mode=2 goes with exponents in x_scale and weight_scale, and quant_mode=0 with floats");
  ANYPU_EXPECT(weights.is_stack() || x.has_exponents(), "weight must be one tensor for all experts");
  ANYPU_EXPECT(a.weight_assist_matrix.size() == (products::is_split_product(x, first) ? 1 : 0),
               "weight_assist_matrix must hold one tensor for int8 by int4, and otherwise none");
  for (const Tensor& assist : a.weight_assist_matrix)
    expect_shape("weight_assist_matrix", assist, {{weights.count(), first.outer()}});
  expect_shape("smooth_scale", a.smooth_scale, {{weights.count(), shape[1]}, {weights.count()}});
  Output values = codes::output(shape, *dtype);
  if (dtype->name == "float4_e2m1fn_x2") values.dtype = own_dtype_of_float4();
  return {values, x.has_exponents() ? quantization::Microscaling(*dtype).scales_of(shape, at::kFloat8_e8m0fnu)
                                    : Output::tensor({shape[0]}, at::kFloat)};
}

const Define<NpuGroupedMatmulSwigluQuantV2> kGroupedMatmulSwigluQuant({
    .contract = R"(
        group_list: int64, smooth_scale: float32, weight_assist_matrix: float32, dequant_mode = 0|1|2|None,
        quant_mode = 0|2|None, group_list_type = 0|1|None, unsupported('the manual rules it out': bias))",
    .prepare = prepare_gated_product,
    .facts = [](const auto& a) -> Facts {
      const Dtype* dequantized = find_dtype(a.dequant_dtype.value_or(0));
      return {{"is_integer", fact(GatedProduct(a).x.is_integer())},
              {"dequantized_dtype", std::string(a.dequant_dtype.value_or(0) == 0 ? "float32"
                                                : dequantized                    ? dequantized->name
                                                                                 : "")},
              layout_of_weight(a.weight[0])[0]};
    },
    .workspace = mark_view_of_matrices<NpuGroupedMatmulSwigluQuantV2>,
    .compute =
        [](const auto& a, Results out) {
          const auto [x, weights, dtype] = GatedProduct(a);
          const int64_t rows = a.x.size(0);
          const RowGroups groups =
              read_groups("group_list", a.group_list, a.group_list_type.value_or(kTotals), rows);
          const Tensor gated = Gate()(products::multiply(x, weights, a.weight_assist_matrix, groups));
          if (a.smooth_scale.defined()) gated.mul_(for_each_row(a.smooth_scale, groups, rows));
          const auto [values, scales] = x.has_exponents() ? quantization::Microscaling(*dtype)(gated)
                                                          : quantization::by_rows(gated, *dtype);
          codes::as_plain(out[0]).copy_(codes::as_plain(values));
          codes::as_plain(out[1]).copy_(scales);
        },
});

const Define<NpuQuantGroupedMatmulDequant> kQuantGroupedMatmulDequant({
    .contract = R"(
        x: float16[rows, inner], quantized_weight: int8[groups, columns, inner],
        weight_scale: float32[groups, columns], group_list: int64[groups], x_scale: float32, smooth_scale: x[inner],
        quant_mode = 'pertoken'|'pertensor'|None, unsupported('no source says how it is applied': bias, x_offset)
        -> x[rows, columns])",
    .check =
        [](const auto& a, Sizes& sizes) {
          const bool is_shared = a.quant_mode == "pertensor";
          ANYPU_EXPECT_SUPPORTED(!is_shared || a.x_scale.defined(),
                                 "'pertensor' is supported only with x_scale");
          expect_shape("x_scale", a.x_scale, {{is_shared ? 1 : sizes["rows"]}});
        },
    .reference = [](const auto& a) -> Tensors {
      const Dtype& int8 = *find_dtype("int8");
      const Tensor x = a.smooth_scale.defined() ? as_float(a.x) * a.smooth_scale : as_float(a.x);
      const Tensor scales = a.x_scale.defined() ? a.x_scale : quantization::scales_of_rows(x, int8, 0);
      const Tensor values = quantization::by_own_scales(x, scales.unsqueeze(1), int8);
      return {products::multiply(
          Factor(Factor::kLeft, "x", values).scale_by("x_scale", scales),
          GroupFactors("quantized_weight", a.quantized_weight.mT()).scale_by("weight_scale", a.weight_scale),
          {}, read_groups("group_list", a.group_list, kTotals, x.size(0)))};
    },
});

std::pair<Factor, GroupFactors> factors_of(const NpuGroupedMatmulFinalizeRouting& a) {
  return {Factor(Factor::kLeft, "x", a.x, a.x_dtype)
              .scale_by("pertoken_scale", a.pertoken_scale, a.pertoken_scale_dtype),
          GroupFactors("w", a.w, a.w_dtype).scale_by("scale", a.scale, a.scale_dtype)};
}

Outputs prepare_finalized_product(const NpuGroupedMatmulFinalizeRouting& a) {
  const auto [x, weights] = factors_of(a);
  const c10::SymDimVector shape = products::shape_of(x, weights, a.group_list);
  const bool is_split = products::is_split_product(x, weights.all[0]);
  const c10::SymInt tokens = a.output_bs.value_or(0) == 0 ? shape[0] : *a.output_bs;
  const int64_t first = a.shared_input_offset.value_or(0);
  ANYPU_EXPECT(tokens >= 0, "output_bs cannot be negative");
  ANYPU_EXPECT(!is_split || a.bias.defined(), "int8 by int4 needs a bias");
  ANYPU_EXPECT(is_split || !a.offset.defined(), "offset is for int8 by int4");
  expect_shape("bias", a.bias, {{weights.count(), shape[1]}});
  expect_shape("offset", a.offset, {{weights.count(), 1, shape[1]}});
  if (a.shared_input.defined()) {
    expect_shape("shared_input", a.shared_input, {{a.shared_input.sym_size(0), shape[1]}});
    ANYPU_EXPECT(first >= 0 && a.shared_input.sym_size(0) + first <= tokens, "the ",
                 a.shared_input.sym_size(0), " rows of shared_input, from row ", first,
                 ", do not lie within the ", tokens, " of the result");
  }
  return {Output::tensor({tokens, shape[1]}, at::kFloat)};
}

void finalize_product(const NpuGroupedMatmulFinalizeRouting& a, Results out) {
  const auto [x, weights] = factors_of(a);
  const int64_t rows = a.x.size(0);
  const RowGroups groups = read_groups("group_list", a.group_list, a.group_list_type.value_or(kSizes), rows);
  const Tensor product = products::multiply(x, weights, a.bias, groups);
  if (a.offset.defined()) {
    const Tensor sums = as_float(a.x).sum(1, /*keepdim=*/true);
    product.addcmul_(x.has_scale() ? sums * x.outer_scales() : sums, for_each_row(a.offset, groups, rows));
  }
  if (a.logit.defined()) product.mul_(a.logit.unsqueeze(1));
  const Tensor tokens = a.row_index.narrow(0, 0, rows_in(groups));
  expect_within("row_index", tokens, 0, out[0].size(0));
  out[0].zero_().index_add_(0, tokens, product.narrow(0, 0, tokens.size(0)));
  if (!a.shared_input.defined()) return;
  out[0]
      .narrow(0, a.shared_input_offset.value_or(0), a.shared_input.size(0))
      .add_(as_float(a.shared_input), a.shared_input_weight.value_or(1));
}

// Adds each row of the product, with its weight, to that of its token.
const Define<NpuGroupedMatmulFinalizeRouting> kGroupedMatmulFinalizeRouting({
    .contract = R"(
        x: any[rows, inner], w: any[groups, first, second], group_list: int64, scale = given, bias: float32|bfloat16,
        offset: float32, shared_input: bfloat16[shared, width], logit: float32[rows], row_index = given,
        row_index: index[rows], dtype: float32, group_list_type = 1|0|None)",
    .prepare = prepare_finalized_product,
    .compute = finalize_product,
});

template <typename Arguments>
InnerGroups inner_groups_of(const Arguments& a) {
  return {a.x1, a.x2, a.x1_scale, a.x2_scale, a.x1_dtype, a.x2_dtype};
}

template <typename Arguments>
void check_added_groups(const Arguments& a, Sizes& sizes) {
  ANYPU_EXPECT(a.call.argument("group_sizes").isNone(), "the vendor's wrapper takes no group_sizes");
  expect_shape("input", a.input, {inner_groups_of(a).shape(sizes["groups"])});
}

template <typename Arguments>
void add_groups(const Arguments& a, const Tensor& sums) {
  for (const RowGroup& group :
       read_groups("group_list", a.group_list, a.group_list_type.value_or(kTotals), a.x2.size(0)))
    sums[group.index].add_(inner_groups_of(a).product(group));
}

#define ANYPU_ADDED_GROUPS_CONTRACT \
  "input: float32[+sums], group_list: int64[groups], group_list_type = 0|1|None"

const Define<NpuAddQuantGmm> kAddQuantGmm({
    .contract = ANYPU_ADDED_GROUPS_CONTRACT "-> like(input)",
    .check = check_added_groups<NpuAddQuantGmm>,
    .compute = [](const auto& a, Results out) { add_groups(a, out[0].copy_(a.input)); },
});

const Define<NpuAddQuantGmmInPlace> kAddQuantGmmInPlace({
    .contract = ANYPU_ADDED_GROUPS_CONTRACT,
    .check = check_added_groups<NpuAddQuantGmmInPlace>,
    .compute = [](const auto& a, Results) { add_groups(a, a.input); },
});

}  // namespace
}  // namespace anypu::vendor_ops
