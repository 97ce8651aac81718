// Activations of half precision whose results are quantized.

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/gates.h"
#include "vendor_ops/cores/row_groups.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Dtype& target_of(const NpuSwigluQuant& a) {
  const Dtype& dtype = codes::named("dst_type", a.dst_type, "int8|int4");
  return dtype.bits == 4 ? codes::int4_in(at::kChar) : dtype;
}

Outputs prepare_swiglu_quant(const NpuSwigluQuant& a) {
  const c10::SymDimVector shape = Gate().shape_for(a.x.sym_sizes());
  const c10::SymInt groups = a.group_index.defined() ? a.group_index.sym_size(0) : 1;
  ANYPU_EXPECT(shape.back() <= 4096, "the last dimension of x can be at most 8192, but is ",
               a.x.sym_size(-1));
  expect_shape("smooth_scales", a.smooth_scales,
               {{groups, shape.back()}, {groups}, {groups == 1 ? shape.back() : groups}});
  ANYPU_EXPECT(a.quant_mode == 1 ||
                   (a.offsets.defined()
                        ? a.smooth_scales.defined() && a.offsets.sym_sizes() == a.smooth_scales.sym_sizes()
                        : !a.smooth_scales.defined()),
               "with quant_mode=0, smooth_scales and offsets must have the same shape");
  return {codes::output(shape, target_of(a)),
          Output::tensor(a.x.sym_sizes().slice(0, a.x.dim() - 1), at::kFloat)};
}

// Unlike other operators' scales, its own are what the values were multiplied by.
void swiglu_quant(const NpuSwigluQuant& a, Results out) {
  const Tensor gated = Gate{.activates_left = a.activate_left}(a.x.flatten(0, -2)),
               scales = out[1].flatten().zero_();
  const int64_t rows = gated.size(0);
  const RowGroups groups = read_groups("group_index", a.group_index, a.group_list_type, rows);
  gated.slice(0, rows_in(groups)).zero_();
  if (a.smooth_scales.defined()) gated.mul_(for_each_row(a.smooth_scales, groups, rows));
  if (a.quant_mode == 1) {
    const Tensor peaks = quantization::scales_of_rows(gated, target_of(a), 1);
    gated.mul_(
        scales.fill_(codes::largest(target_of(a))).div_(peaks).masked_fill_(peaks == 0, 0).unsqueeze(1));
  } else if (a.offsets.defined()) {
    gated.add_(for_each_row(a.offsets, groups, rows));
  }
  out[0].flatten(0, -2).copy_(codes::encode(gated, target_of(a)));
}

const Define<NpuSwigluQuant> kSwigluQuant({
    .contract =
        R"(x: float[+rows, 2*half], smooth_scales: float32, offsets: float32, group_index: int32[groups],
                   quant_mode = 1|0, group_list_type = 0|1)",
    .prepare = prepare_swiglu_quant,
    .compute = swiglu_quant,
});

const Dtype& target_of(const NpuGeluQuant& a) {
  return codes::named("dst_type", a.dst_type, quantization::kByteDtypes);
}

const Define<NpuGeluQuant> kGeluQuant({
    .contract =
        R"(input: float[*rows, width], input_scale: input|float32[scales], input_offset: like(input_scale),
                   approximate = 'none'|'tanh', quant_mode = 'dynamic'|'static')",
    .prepare = [](const auto& a) -> Outputs {
      const Output values = codes::output(a.input.sym_sizes(), target_of(a));
      codes::rounding_of(a.round_mode, target_of(a));
      expect_shape("input_scale", a.input_scale, {{a.input.sym_size(-1)}, {1}});
      if (a.quant_mode == "dynamic")
        return {values, Output::tensor(a.input.sym_sizes().slice(0, a.input.dim() - 1), at::kFloat)};
      ANYPU_EXPECT(a.input_scale.defined(), "quant_mode='static' needs input_scale");
      return {values, Output::known(Tensor())};
    },
    .facts = [](const auto& a) -> Facts { return {{"result_dtype", std::string(target_of(a).name)}}; },
    .reference = [](const auto& a) -> Tensors {
      const Dtype& dtype = target_of(a);
      const codes::Rounding rounding = codes::rounding_of(a.round_mode, dtype);
      const Tensor y = activated(as_float(a.input), a.approximate == "tanh" ? FusedActivation::kTanhGelu
                                                                            : FusedActivation::kErfGelu);
      if (a.quant_mode == "static")
        return {quantization::by_scale(y, a.input_scale, a.input_offset, /*divides=*/false, dtype, rounding)};
      const auto [values, scales] =
          quantization::by_rows(a.input_scale.defined() ? y * a.input_scale : y, dtype, 0, rounding);
      return {values, scales};
    },
});

// These counts may run past the last row.
RowGroups groups_up_to(const Tensor& counts, int64_t rows) {
  return read_groups("group_index", counts.defined() ? counts.cumsum(0).clamp_max_(rows) : counts, kTotals,
                     rows);
}

void expect_weight_for_rows(const Tensor& weight, const Tensor& x) {
  const c10::SymInt rows = c10::multiply_integers(x.sym_sizes().slice(0, x.dim() - 1));
  ANYPU_EXPECT(!weight.defined() || weight.sym_numel() == rows, "weight must hold one value for each of the ",
               rows, " rows, but has the shape ", weight.sym_sizes());
}

Outputs prepare_swiglu_group_quant(const NpuSwigluGroupQuant& a) {
  const c10::SymDimVector shape = Gate().shape_for(a.x.sym_sizes());
  const c10::SymInt groups = a.group_index.defined() ? a.group_index.sym_size(0) : 1;
  expect_weight_for_rows(a.weight, a.x);
  ANYPU_EXPECT(a.clamp_limit == -1 || a.clamp_limit > 0, "clamp_limit must be -1 or positive, but is ",
               a.clamp_limit);
  if (a.quant_mode == 2) {
    ANYPU_EXPECT(a.scale.defined(), "quant_mode=2 needs scale");
    expect_shape("scale", a.scale, {{groups}});
  } else {
    ANYPU_EXPECT(a.dst_type_max > 0, "dst_type_max must be positive, but is ", a.dst_type_max);
  }
  return {Output::tensor(shape, at::kByte), Output::tensor({a.quant_mode == 2 ? 0 : groups}, at::kFloat),
          Output::tensor(a.output_origin ? shape : c10::SymDimVector{0}, a.x.scalar_type())};
}

void swiglu_group_quant(const NpuSwigluGroupQuant& a, Results out) {
  constexpr double kLeastPeak = 1e-8;
  const Tensor gated = Gate{.limit = a.clamp_limit}(a.x.flatten(0, -2));
  const RowGroups groups = groups_up_to(a.group_index, gated.size(0));
  if (a.weight.defined()) gated.mul_(a.weight.reshape({gated.size(0), 1}));
  gated.slice(0, rows_in(groups)).zero_();
  if (a.output_origin) out[2].flatten(0, -2).copy_(gated);
  const Dtype& dtype = *find_dtype("hifloat8");
  for (const auto [index, begin, size] : groups) {
    const Tensor part = gated.narrow(0, begin, size);
    if (a.quant_mode == 2) {
      part.mul_(a.scale[index]);
    } else {
      part.div_(out[1][index].copy_(
          quantization::scales_of_rows(part.flatten(), dtype, 1).clamp_min_(kLeastPeak) / a.dst_type_max));
    }
  }
  out[0].flatten(0, -2).copy_(codes::encode(gated, dtype));
}

// The vendor's wrapper allocates results only for the two modes of HiFloat8.
const Define<NpuSwigluGroupQuant> kSwigluGroupQuant({
    .contract = "x: float[+rows, 2*half], weight: float32, group_index: int64[groups], scale: float32, "
                "quant_mode = 3|2",
    .prepare = prepare_swiglu_group_quant,
    .compute = swiglu_group_quant,
});

const Define<NpuSwigluGroupQuantBackward> kSwigluGroupQuantBackward({
    .contract = R"(x: float[+rows, 2*half], grad_y: x[*rows, half], y_origin: like(grad_y), weight: float32,
                   group_index: int64[groups])",
    .prepare = [](const auto& a) -> Outputs {
      expect_weight_for_rows(a.weight, a.x);
      ANYPU_EXPECT(!a.weight.defined() || a.y_origin.defined(), "weight needs y_origin");
      return {Output::like(a.x),
              a.weight.defined() ? Output::like(a.weight) : Output::tensor({0}, at::kFloat)};
    },
    .compute =
        [](const auto& a, Results out) {
          const Tensor grad = as_float(a.grad_y).flatten(0, -2), to_x = out[0].flatten(0, -2);
          const int64_t rows = grad.size(0), used = rows_in(groups_up_to(a.group_index, rows));
          const Tensor weighted = a.weight.defined() ? grad * a.weight.reshape({rows, 1}) : grad;
          to_x.copy_(Gate{.limit = a.clamp_limit}.gradient(a.x.flatten(0, -2), weighted))
              .slice(0, used)
              .zero_();
          if (a.weight.defined())
            out[1].flatten().copy_((grad * a.y_origin.flatten(0, -2)).sum(1)).slice(0, used).zero_();
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
