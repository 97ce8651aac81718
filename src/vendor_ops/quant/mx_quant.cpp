// Microscaling: blocks of 32 values share a power of two.

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

quantization::Microscaling microscaling_of(const NpuDynamicMxQuant& a) {
  quantization::Microscaling scaling(*find_dtype(a.dst_type), a.round_mode, a.scale_alg.value_or(0),
                                     a.dst_type_max);
  scaling.least_peak = a.max_low_bound;
  scaling.axis = a.axis;
  scaling.block = a.block_size;
  return scaling;
}

const Define<NpuDynamicMxQuant> kDynamicMxQuant({
    .contract = R"(
        input: float[*before, length@axis, *after],
        dst_type: float4_e2m1fn_x2|float4_e1m2fn_x2|float8_e5m2|float8_e4m3fn
        -> dst_type[*before, length, *after], uint8[*before, pairs, *after, 2])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.block_size > 0 && a.block_size % 32 == 0 && a.block_size <= 1024,
                       "block_size must be a multiple of 32 up to 1024, but is ", a.block_size);
          ANYPU_EXPECT(
              a.scale_alg != 2 || (a.block_size == 32 && find_dtype(a.dst_type)->name == "float4_e2m1fn_x2"),
              "scale_alg=2 is for float4_e2m1fn_x2 in blocks of 32");
          ANYPU_EXPECT(a.max_low_bound == 0 || (a.max_low_bound > 0 && a.scale_alg == 1),
                       "max_low_bound must be 0, or positive with scale_alg=1");
          const Output scales = microscaling_of(a).scales_of(a.input.sym_sizes());
          sizes.set("pairs", scales.shape[c10::maybe_wrap_dim(a.axis, a.input.dim())]);
        },
    .reference = [](const auto& a) -> Tensors {
      const auto [values, scales] = microscaling_of(a)(a.input);
      return {values, scales};
    },
});

const Dtype& source_of(const NpuAntiMxQuant& a) {
  return codes::named("src_type", a.src_type, quantization::kMicroscaledDtypes);
}

const Define<NpuAntiMxQuant> kAntiMxQuant({
    .contract = "x: uint8|float8_e4m3fn|float8_e5m2[+values], mxscale: uint8|float8_e8m0fnu",
    .prepare = [](const auto& a) -> Outputs {
      quantization::Microscaling scaling(source_of(a));
      scaling.axis = a.axis.value_or(-1);
      ANYPU_EXPECT_OR(kType, a.x.scalar_type() == scaling.dtype.stored(),
                      "src_type says that x is a tensor of ", scaling.dtype.stored(), ", but it is one of ",
                      a.x.scalar_type());
      ANYPU_EXPECT(a.x.dim() <= 7, "x can have at most 7 dimensions, but has ", a.x.dim());
      c10::SymDimVector shape(a.x.sym_sizes());
      shape.back() *= scaling.dtype.per_element();
      expect_shape("mxscale", a.mxscale, {scaling.scales_of(shape).shape});
      return {codes::output(shape, codes::named("dst_type", a.dst_type, "bfloat16|float16|float32"))};
    },
    .reference = [](const auto& a) -> Tensors {
      quantization::Microscaling scaling(source_of(a));
      scaling.axis = a.axis.value_or(-1);
      const Tensor values = codes::decode(a.x, scaling.dtype);
      return {values * scaling.powers(a.mxscale, values.size(scaling.axis))};
    },
});

quantization::Microscaling microscaling_of(const NpuDynamicBlockMxQuant& a, int64_t axis) {
  quantization::Microscaling scaling(codes::named("dst_type", a.dst_type, quantization::kMicroscaledDtypes),
                                     a.round_mode, a.scale_alg, a.dst_type_max);
  scaling.axis = axis;
  return scaling;
}

// A square block has one scale, which is listed for each of its rows and for each of its columns.
const Define<NpuDynamicBlockMxQuant> kDynamicBlockMxQuant({
    .contract = "input: float16|bfloat16[+rows, columns], scale_alg = 0|2",
    .prepare = [](const auto& a) -> Outputs {
      const c10::SymIntArrayRef shape = a.input.sym_sizes();
      const quantization::Microscaling along_rows = microscaling_of(a, -1);
      ANYPU_EXPECT(shape.size() <= 3, "input must have 2 or 3 dimensions, but has ", shape.size());
      ANYPU_EXPECT(a.scale_alg == 0 || along_rows.top == 6 || along_rows.top == 7,
                   "scale_alg=2 is for float4_e2m1fn_x2, with a dst_type_max of 0, 6 or 7");
      return {codes::output(shape, along_rows.dtype), along_rows.scales_of(shape),
              microscaling_of(a, -2).scales_of(shape)};
    },
    .reference = [](const auto& a) -> Tensors {
      const quantization::Microscaling along_rows = microscaling_of(a, -1);
      const quantization::BlockScaling squares{along_rows.dtype, along_rows.block, along_rows.block};
      const Tensor peaks = squares.spread(squares.peaks(a.input), a.input), scales = along_rows(peaks).scales;
      const Tensor scaled = a.input.to(at::kDouble) / along_rows.powers(scales, a.input.size(-1));
      return {codes::encode(scaled, along_rows.dtype, along_rows.rounding), scales,
              microscaling_of(a, -2)(peaks).scales};
    },
});

quantization::Microscaling microscaling_of(const NpuDynamicDualLevelMxQuant& a) {
  return {*find_dtype("float4_e2m1fn_x2"), a.round_mode};
}

// Blocks of 512 get a scale of float32 first.
const Define<NpuDynamicDualLevelMxQuant> kDynamicDualLevelMxQuant({
    .contract = R"(input: float16|bfloat16[*rows, width], smooth_scale: input[width]
                   -> float4_e2m1fn_x2[*rows, width], float32[*rows, blocks], uint8[*rows, pairs, 2])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.input.dim() <= 7, "input can have at most 7 dimensions, but has ", a.input.dim());
          sizes.set("blocks", (sizes["width"] + 511) / 512);
          sizes.set("pairs", microscaling_of(a).scales_of({sizes["width"]}).shape[0]);
        },
    .reference = [](const auto& a) -> Tensors {
      const quantization::Microscaling fine = microscaling_of(a);
      const quantization::BlockScaling coarse{fine.dtype, 1, 512};
      const Tensor x = as_float(a.smooth_scale.defined() ? a.input * a.smooth_scale : a.input).unsqueeze(0);
      const Tensor first = coarse.peaks(x) / codes::largest(fine.dtype);
      const auto [values, second] =
          fine((x / coarse.spread(first.masked_fill(first == 0, 1), x))[0].to(a.input.scalar_type()));
      return {values, first[0], second};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
