#include "distributed/named_groups.h"
#include "vendor_ops/comm/schemas.h"
#include "vendor_ops/cores/communication.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/products.h"
#include "vendor_ops/cores/quantization.h"

namespace anypu::vendor_ops {
namespace {

std::pair<Factor, Factor> factors_of(const NpuMmAllReduceBase& a) {
  Factor x(Factor::kLeft, "x1", a.x1, a.x1_dtype), weight(Factor::kRight, "x2", a.x2, a.x2_dtype);
  const auto [x_blocks, weight_blocks] = products::blocks_of(a.group_sizes);
  ANYPU_EXPECT_OR(kType, x.is_quantized() ? !a.antiquant_scale.defined() : !a.dequant_scale.defined(),
                  "dequant_scale is for a quantized x1, and antiquant_scale for any other");
  x.scale_by("pertoken_scale", a.pertoken_scale, a.pertoken_scale_dtype, x_blocks);
  weight.scale_by("dequant_scale", a.dequant_scale, a.dequant_scale_dtype, weight_blocks)
      .scale_by("antiquant_scale", a.antiquant_scale, {}, {.inner = a.antiquant_group_size})
      .shift_by("antiquant_offset", a.antiquant_offset);
  return {x, weight};
}

Outputs prepare_all_reduce(const NpuMmAllReduceBase& a) {
  const auto [x, weight] = factors_of(a);
  const c10::SymDimVector shape = products::shape_of(x, weight);
  ANYPU_EXPECT(a.x1.dim() <= 3, "x1 must have 2 or 3 dimensions, but has the shape ", a.x1.sym_sizes());
  ANYPU_EXPECT_OR(kType, a.x1.scalar_type() != at::kFloat && !products::is_split_product(x, weight),
                  "x1 must be float16 or bfloat16, or quantized like x2");
  ANYPU_EXPECT(weight.has_scale() == weight.is_quantized(), "a quantized x2 needs its scale");
  at::ScalarType dtype = a.x1.scalar_type(), bias = dtype;
  if (x.is_integer()) {
    dtype = a.dequant_scale.scalar_type() == at::kBFloat16 ? at::kBFloat16 : at::kHalf;
    bias = at::kInt;
  } else if (x.is_quantized()) {
    ANYPU_EXPECT(a.y_dtype.has_value(), "x1 of ", x.dtype().name, " needs a y_dtype");
    dtype = codes::named("y_dtype", a.y_dtype, "float16|bfloat16|float32").torch;
    bias = at::kFloat;
  }
  expect_shape("bias", a.bias, {{shape.back()}});
  expect_shape("x3", a.x3, {shape});
  ANYPU_EXPECT_OR(kType, !a.bias.defined() || a.bias.scalar_type() == bias, "bias must be ", bias);
  ANYPU_EXPECT_OR(kType, !a.x3.defined() || a.x3.scalar_type() == dtype, "x3 must be ", dtype);
  ANYPU_EXPECT(!a.comm_quant_scale_1.defined() || (x.is_quantized() && a.comm_quant_scale_2.defined() &&
                                                   a.comm_quant_scale_1.scalar_type() == dtype),
               "comm_quant_scale_1 needs a quantized x1, comm_quant_scale_2 and the result's dtype");
  expect_shape("comm_quant_scale_1", a.comm_quant_scale_1, {{shape.back()}, {1, shape.back()}});
  ANYPU_EXPECT(
      a.comm_quant_mode == 0 || (x.dtype().name.starts_with("float8") && !a.comm_quant_scale_1.defined()),
      "comm_quant_mode=1 is for x1 of float8, without comm_quant_scale_1");
  return {Output::tensor(shape, dtype)};
}

const Define<NpuMmAllReduceBase> kMatmulAllReduce({
    .contract = R"(
        comm_quant_scale_1: float16|bfloat16[+scales], comm_quant_scale_2: like(comm_quant_scale_1),
        x2: any[inner, columns], reduce_op = 'sum', comm_turn = 0, comm_quant_mode = 0|1)",
    .prepare = prepare_all_reduce,
    .facts = [](const auto& a) -> Facts {
      return {{"ranks", fact(distributed::size_of_group(std::string(a.hcom)))}};
    },
    // Each rank's bias is counted.
    .reference = [](const auto& a) -> Tensors {
      const auto [x, weight] = factors_of(a);
      const Tensor product = products::multiply(x, weight, a.bias);
      if (a.x3.defined()) product.add_(a.x3);
      if (a.comm_quant_mode == 1) {
        // The parts travel in the dtype of x1, with a scale for each 128 columns, and so does their sum.
        const quantization::BlockScaling tiles{x.dtype()};
        return {tiles.round_trip(communication::sum_over_ranks(*a.call.group, tiles.round_trip(product)))};
      }
      if (!a.comm_quant_scale_1.defined()) return {communication::sum_over_ranks(*a.call.group, product)};
      // The parts travel as int8, and so does their sum.
      const Tensor first = as_float(a.comm_quant_scale_1), second = as_float(a.comm_quant_scale_2);
      const Dtype& int8 = *find_dtype("int8");
      const Tensor sum = communication::sum_over_ranks(
          *a.call.group, quantization::by_scale(product, first, {}, /*divides=*/true, int8));
      return {quantization::by_scale(sum, first / second, {}, /*divides=*/false, int8) * second};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
