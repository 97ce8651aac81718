// Microscaling: blocks of 32 values share a power of two.

#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

quantization::Microscaling microscaling_of(const NpuDynamicMxQuant& a) {
  quantization::Microscaling scaling(*find_dtype(a.dst_type), a.round_mode, a.scale_alg.value_or(0));
  scaling.axis = a.axis;
  scaling.block = a.block_size;
  return scaling;
}

const Define<NpuDynamicMxQuant> kDynamicMxQuant({
    .contract = R"(
        input: float[*before, length@axis, *after],
        dst_type: float4_e2m1fn_x2|float4_e1m2fn_x2|float8_e5m2|float8_e4m3fn,
        unsupported('anypu has the rules 0 and 1 for scaling': dst_type_max, max_low_bound)
        -> dst_type[*before, length, *after], uint8[*before, pairs, *after, 2])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.block_size > 0 && a.block_size % 32 == 0 && a.block_size <= 1024,
                       "block_size must be a multiple of 32 up to 1024, but is ", a.block_size);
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
      const int64_t axis = c10::maybe_wrap_dim(a.axis.value_or(-1), a.x.dim());
      const Tensor values = codes::decode(a.x, source_of(a));
      const Tensor scales = codes::decode(a.mxscale, *find_dtype("float8_e8m0fnu"));
      const Tensor blocks = scales.movedim(-1, axis + 1).flatten(axis, axis + 1);
      return {values * blocks.repeat_interleave(32, axis).narrow(axis, 0, values.size(axis))};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
