#include "vendor_ops/cores/quantization.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<NpuDynamicMxQuant> kDynamicMxQuant({
    .contract = R"(
        input: float[*before, length@axis, *after],
        dst_type: float4_e2m1fn_x2|float4_e1m2fn_x2|float8_e5m2|float8_e4m3fn,
        unsupported('anypu has one rule for rounding and scaling': round_mode, scale_alg, dst_type_max,
                    max_low_bound)
        -> dst_type[*before, length, *after], uint8[*before, pairs, *after, 2])",
    .check =
        [](const auto& a, Sizes& sizes) {
          ANYPU_EXPECT(a.block_size > 0 && a.block_size % 32 == 0 && a.block_size <= 1024,
                       "block_size must be a multiple of 32 up to 1024, but is ", a.block_size);
          sizes.set("pairs", (sizes["length"] + (2 * a.block_size - 1)) / (2 * a.block_size));
        },
    .reference = [](const auto& a) -> Tensors {
      const auto [values, scales] =
          quantization::microscale(a.input, a.axis, a.block_size, *find_dtype(a.dst_type));
      return {values, scales};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
