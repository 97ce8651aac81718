// Products by groups that quantize their input or their result.

#include "npu/device/formats.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/gates.h"
#include "vendor_ops/cores/products.h"
#include "vendor_ops/moe/schemas.h"

namespace anypu::vendor_ops {
namespace {

struct GatedProduct {
  explicit GatedProduct(const NpuGroupedMatmulSwigluQuantV2& a)
      : x(Factor::kLeft, "x", a.x, a.x_dtype), weights("weight", a.weight, a.weight_dtype) {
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

Outputs prepare_gated_product(const NpuGroupedMatmulSwigluQuantV2& a) {
  ANYPU_EXPECT_SUPPORTED(a.weight.empty() || a.weight[0].dim() != 5,
                         "a weight in tiles of its own is not supported: pass [experts, rows, columns]");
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
  return {codes::output(shape, *dtype),
          x.has_exponents() ? quantization::Microscaling(*dtype).scales_of(shape, at::kFloat8_e8m0fnu)
                            : Output::tensor({shape[0]}, at::kFloat)};
}

const Define<NpuGroupedMatmulSwigluQuantV2> kGroupedMatmulSwigluQuant({
    .contract = R"(
        group_list: int64, smooth_scale: float32, weight_assist_matrix: float32, dequant_mode = 0|1|2|None,
        quant_mode = 0|2|None, group_list_type = 0|1|None, unsupported('the manual rules it out': bias))",
    .prepare = prepare_gated_product,
    .facts = [](const auto& a) -> Facts {
      return {{"is_integer", fact(GatedProduct(a).x.is_integer())},
              {"weight_is_plain", fact(!is_abstract(a.weight[0]) && !npu::private_format_of(a.weight[0]))}};
    },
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
          out[0].copy_(values);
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

}  // namespace
}  // namespace anypu::vendor_ops
