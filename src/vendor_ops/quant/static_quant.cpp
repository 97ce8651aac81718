// Quantizing by given scales and back, and the packed forms of scales and weights.

#include <ATen/TensorSubclassLikeUtils.h>

#include "npu/device/formats.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Dtype& target_of(const NpuQuantize& a) {
  if (a.div_mode)
    return codes::named("dtype", a.dtype, "int8|uint8|int32|float8_e4m3fn|float8_e5m2|hifloat8");
  const Dtype& dtype = codes::named("dtype", a.dtype, "int8|int4|int32|float8_e4m3fn|float8_e5m2|hifloat8");
  return dtype.torch == at::kInt ? *find_dtype("int4") : dtype;
}

// The input's shape with 1 in place of all sizes but that along which the scales vary.
c10::SymDimVector shape_of_scales(const NpuQuantize& a) {
  c10::SymDimVector shape(a.input.dim(), 1);
  if (a.scales.sym_numel() == 1) return shape;
  ANYPU_EXPECT(a.div_mode || a.axis >= -2, "without div_mode, axis must be at least -2, but is ", a.axis);
  const int64_t axis = c10::maybe_wrap_dim(a.div_mode ? a.axis : std::min<int64_t>(a.axis, -1), a.input.dim(),
                                           /*wrap_scalar=*/false);
  shape[axis] = a.input.sym_size(axis);
  return shape;
}

Outputs prepare_quantize(const NpuQuantize& a) {
  const c10::SymDimVector shape = shape_of_scales(a), list{c10::multiply_integers(shape)};
  expect_shape("scales", a.scales, {list, a.div_mode ? list : shape});
  const at::ScalarType input = a.input.scalar_type(), scales = a.scales.scalar_type();
  const at::ScalarType zeros = a.zero_points.defined() ? a.zero_points.scalar_type() : scales;
  if (a.div_mode) {
    ANYPU_EXPECT_OR(
        kType, (scales != at::kBFloat16 && zeros != at::kBFloat16) || (input == scales && zeros == scales),
        "if scales or zero_points are bfloat16, all three tensors must be");
  } else {
    ANYPU_EXPECT_OR(kType, (input == at::kFloat || scales == input) && zeros == scales,
                    "without div_mode, scales and zero_points must have the input's dtype");
  }
  return {codes::output(a.input.sym_sizes(), target_of(a))};
}

const Define<NpuQuantize> kQuantize({
    .contract = "input: float, scales: float[+scale], zero_points: float|int8|uint8|int32[*scale]",
    .prepare = prepare_quantize,
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(target_of(a).name)}}; },
    .reference = [](const auto& a) -> Tensors {
      const c10::SymDimVector shape = shape_of_scales(a);
      const Tensor zeros = a.zero_points.defined() ? a.zero_points.reshape_symint(shape) : Tensor();
      return {
          quantization::by_scale(a.input, a.scales.reshape_symint(shape), zeros, a.div_mode, target_of(a))};
    },
});

const Dtype& target_of(const NpuGroupQuant& a) { return codes::named("dst_dtype", a.dst_dtype, "int8|int4"); }

const Define<NpuGroupQuant> kGroupQuant({
    .contract =
        "x: float[rows, width], scale: float[groups, width], group_index: index[groups], offset: scale",
    .prepare = [](const auto& a) -> Outputs {
      ANYPU_EXPECT(a.scale.sym_size(0) > 0, "there must be at least one group");
      expect_shape("offset", a.offset, {{1}, {}});
      return {codes::output(a.x.sym_sizes(), target_of(a))};
    },
    .reference = [](const auto& a) -> Tensors {
      const RowGroups groups = read_groups("group_index", a.group_index, kTotals, a.x.size(0));
      return {quantization::by_scale(a.x, for_each_row(a.scale, groups, a.x.size(0)), a.offset,
                                     /*divides=*/false, target_of(a))};
    },
});

// An empty zero_point stands for none.
const Define<AtbPrivateNpuQuantizePerTensor> kBoostedQuantize({
    .contract = "x: float16|bfloat16[*dims], scale: x[broadcast(dims)], zero_point: int8, y: int8[*dims]",
    .check =
        [](const auto& a, Sizes&) {
          expect_shape("zero_point", a.zero_point, {c10::SymDimVector(a.scale.sym_sizes()), {0}});
        },
    .compute =
        [](const auto& a, Results) {
          const Tensor whole = (as_float(a.x) / a.scale).round_();
          a.y.copy_(
              codes::encode(a.zero_point.numel() > 0 ? whole + a.zero_point : whole, *find_dtype("int8")));
        },
});

const Dtype& held_in(const NpuAntiQuant& a) {
  const Dtype& dtype = a.x.scalar_type() == at::kByte ? *find_dtype("hifloat8") : codes::held_by("x", a.x);
  return codes::named("src_dtype", a.src_dtype, dtype.name);
}

const Define<NpuAntiQuant> kAntiQuant({
    .contract = R"(x: int8|int32|uint8|float8_e4m3fn|float8_e5m2[+values], scale: float32|bfloat16[scales],
                   offset: like(scale))",
    .prepare = [](const auto& a) -> Outputs {
      c10::SymDimVector shape(a.x.sym_sizes());
      shape.back() *= held_in(a).per_element();
      expect_shape("scale", a.scale, {{shape.back()}, {1}});
      ANYPU_EXPECT_OR(kType, held_in(a).name.starts_with("int") || a.scale.scalar_type() == at::kFloat,
                      "the scale of ", held_in(a).name, " must be float32");
      return {codes::output(shape, codes::named("dst_dtype", a.dst_dtype, "float16|bfloat16"))};
    },
    .reference = [](const auto& a) -> Tensors {
      const Tensor values = codes::decode(a.x, held_in(a));
      return {(a.offset.defined() ? values + a.offset : values) * a.scale};
    },
});

const Define<NpuTransQuantParam> kTransQuantParam({
    .contract = "scale: float32[+scales], offset: float32, round_mode = 0|1|None",
    .prepare = [](const auto& a) -> Outputs {
      ANYPU_EXPECT(a.scale.dim() <= 2, "scale must have 1 or 2 dimensions, but has ", a.scale.dim());
      const bool is_shared =
          a.offset.defined() && a.offset.dim() == 1 && a.scale.dim() == 1 && a.scale.sym_size(0) == 1;
      const c10::SymDimVector shape((is_shared ? a.offset : a.scale).sym_sizes());
      expect_shape("offset", a.offset, {shape, c10::SymDimVector(shape.size(), 1)});
      return {Output::tensor(shape, at::kLong)};
    },
    .reference = [](const auto& a) -> Tensors {
      return {codes::pack_scale(a.scale, a.offset, a.round_mode == 1)};
    },
});

const Define<NpuConvertWeightToInt4pack> kConvertWeightToInt4pack({
    .contract = "weight: int32|float32[+rows, 8*words] -> weight[*rows, words]",
    .check =
        [](const auto& a, Sizes&) {
          ANYPU_EXPECT(a.weight.dim() <= 3 && a.weight.sym_numel() > 0 && a.weight.is_contiguous(),
                       "weight must be contiguous, with 2 or 3 dimensions and not empty");
        },
    .compute =
        [](const auto& a, Results out) {
          const Dtype& float4 = *find_dtype("float4_e2m1fn_x2");
          if (a.weight.scalar_type() == at::kInt) {
            out[0].view(at::kByte).copy_(codes::pack(a.weight.bitwise_and(15), 4));
            return;
          }
          // It does not round: a value whose leading bits are not those of a float4 becomes 0.
          const Tensor leading = a.weight.view(at::kInt).bitwise_and(-(1 << 22)).view(at::kFloat);
          const Tensor is_other = codes::decode(codes::encode(leading, float4), float4) != leading;
          out[0].view(at::kByte).copy_(codes::encode(leading.masked_fill(is_other, 0), float4));
        },
});

// A card only lays the weight out in tiles, which here is a format of the same bytes.
const Define<NpuWeightQuantPreprocess> kWeightQuantPreprocess({
    .contract = R"(weight: any[+rows, columns], weight_scale: any[+pairs, columns, 2], x_dtype: float8_e4m3fn,
                   weight_dtype: float4_e2m1fn_x2, weight_scale_dtype: float8_e8m0fnu, x_scale_dtype = given,
                   x_scale_dtype: float8_e8m0fnu)",
    .check =
        [](const auto& a, Sizes&) {
          const int64_t first = a.weight.dim() - 2;
          ANYPU_EXPECT(first <= 1 && a.weight_scale.dim() == first + 3,
                       "weight must have 2 or 3 dimensions, and weight_scale one more");
          for (const Tensor& tensor : {a.weight, a.weight_scale}) {
            ANYPU_EXPECT(tensor.sym_stride(first + 1) == tensor.sym_stride(first) * tensor.sym_size(first),
                         "weight and weight_scale must be transposed views");
          }
        },
    .compose = [](const auto& a) -> Tensors {
      const auto copied = [](const Tensor& tensor) { return tensor.defined() ? tensor.clone() : tensor; };
      constexpr int kTilesOf16 = 50;
      const Tensor weight = a.weight.mT().clone(at::MemoryFormat::Contiguous);
      if (!at::isTensorSubclassLike(weight)) npu::give_format(weight, kTilesOf16);
      return {weight.mT(), a.weight_scale.clone(), copied(a.weight_offset), copied(a.bias)};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
