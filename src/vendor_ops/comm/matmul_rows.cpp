// Products whose rows are divided among the ranks, before or after.

#include "vendor_ops/comm/group_size.h"
#include "vendor_ops/comm/schemas.h"
#include "vendor_ops/cores/communication.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/products.h"

namespace anypu::vendor_ops {
namespace {

// What the two operators for half precision and int8 share.
#define ANYPU_ROWS_CONTRACT                                                                           \
  "input: float16|bfloat16|int8[rows, inner], x2: input[inner, columns], x1_scale: float32[rows, 1]," \
  "x2_scale: float32|int64[1, columns], comm_turn = 0,"

template <typename Arguments>
at::ScalarType checked_result_dtype(const Arguments& a) {
  expect_group_size("world_size", a.world_size, a.hcom);
  const bool is_quantized = a.input.scalar_type() == at::kChar;
  ANYPU_EXPECT_OR(kType, a.x2_scale.defined() == is_quantized && (is_quantized || !a.x1_scale.defined()),
                  "int8 needs x2_scale, and other dtypes take no scales");
  expect_shape("bias", a.bias, {{a.x2.sym_size(1)}});
  ANYPU_EXPECT_OR(kType, !a.bias.defined() || is_quantized || a.bias.scalar_type() == a.input.scalar_type(),
                  "bias must have the input's dtype");
  if (!is_quantized) return a.input.scalar_type();
  return a.x2_scale.scalar_type() == at::kLong
             ? at::kHalf
             : codes::named("output_dtype", a.output_dtype, "bfloat16|float16").torch;
}

template <typename Arguments>
Tensor product_of_rows(const Tensor& rows, const Tensor& scales, const Arguments& a) {
  return products::multiply(Factor(Factor::kLeft, "input", rows).scale_by("x1_scale", scales),
                            Factor(Factor::kRight, "x2", a.x2).scale_by("x2_scale", a.x2_scale), a.bias);
}

Output own_rows_of(c10::SymIntArrayRef shape, int64_t ranks, at::ScalarType dtype) {
  ANYPU_EXPECT(shape[0] % ranks == 0, "world_size ", ranks, " must divide the input's ", shape[0], " rows");
  return Output::tensor({shape[0] / ranks, shape[1]}, dtype);
}

const Define<NpuMmReduceScatterBase> kMatmulReduceScatter({
    .contract = ANYPU_ROWS_CONTRACT "reduce_op = 'sum'",
    .prepare = [](const auto& a) -> Outputs {
      const at::ScalarType dtype = checked_result_dtype(a);
      return {own_rows_of({a.input.sym_size(0), a.x2.sym_size(1)}, a.world_size, dtype)};
    },
    // The whole bias and scales are those of the ranks, side by side.
    .splits = [](const auto&) -> Splits {
      return {{{{"input", 1}, {"x2", 0}, {"bias", 0}, {"x1_scale", 1}, {"x2_scale", 0}}, {0}}};
    },
    .reference = [](const auto& a) -> Tensors {
      return {communication::sum_of_own_rows(*a.call.group, product_of_rows(a.input, a.x1_scale, a))};
    },
});

const Define<NpuAllGatherBaseMm> kAllGatherMatmul({
    .contract = ANYPU_ROWS_CONTRACT "gather_index = 0",
    .prepare = [](const auto& a) -> Outputs {
      const c10::SymInt rows = a.input.sym_size(0) * a.world_size;
      Output gathered = Output::tensor({rows, a.input.sym_size(1)}, a.input.scalar_type());
      if (!a.gather_output) gathered.shape = {0};
      return {Output::tensor({rows, a.x2.sym_size(1)}, checked_result_dtype(a)), gathered};
    },
    .splits = [](const auto&) -> Splits {
      return {{{{"input", 0}, {"x1_scale", 0}}, {}},
              {{{"input", 0}, {"x1_scale", 0}, {"x2", 1}, {"bias", 0}, {"x2_scale", 1}}, {1}}};
    },
    .reference = [](const auto& a) -> Tensors {
      const Group& group = *a.call.group;
      const Tensor rows = communication::gather_rows(group, a.input);
      const Tensor scales = a.x1_scale.defined() ? communication::gather_rows(group, a.x1_scale) : Tensor();
      return {product_of_rows(rows, scales, a), rows};
    },
});

template <typename Arguments>
std::pair<Factor, Factor> factors_of_rows(const Tensor& rows, const Tensor& scales, const Arguments& a) {
  const auto [x_blocks, weight_blocks] = products::blocks_of(a.group_sizes);
  return {Factor(Factor::kLeft, "input", rows, a.x1_dtype)
              .scale_by("x1_scale", scales, a.x1_scale_dtype, x_blocks),
          Factor(Factor::kRight, "x2", a.x2, a.x2_dtype)
              .scale_by("x2_scale", a.x2_scale, a.x2_scale_dtype, weight_blocks)};
}

// That of this rank's rows alone.
template <typename Arguments>
Output own_quantized_product(const Arguments& a) {
  expect_group_size("world_size", a.world_size, a.hcom);
  const auto [x, weight] = factors_of_rows(a.input, a.x1_scale, a);
  const c10::SymDimVector shape = products::shape_of(x, weight);
  ANYPU_EXPECT_OR(kType, x.dtype().bits == weight.dtype().bits && x.dtype().bits <= 16,
                  "input and x2 must be equally wide, and no wider than 16 bits");
  ANYPU_EXPECT(!x.is_quantized() || (weight.has_scale() && a.y_dtype),
               "quantized factors need x2_scale and y_dtype");
  expect_shape("bias", a.bias, {{shape[1]}});
  return Output::tensor(shape, codes::named("y_dtype", a.y_dtype,
                                            x.is_quantized() ? "float16|bfloat16|float32" : x.dtype().name)
                                   .torch);
}

#define ANYPU_QUANTIZED_ROWS_CONTRACT                                                    \
  "input: any[rows, first], x2: any[second, columns], bias: float|int32, comm_turn = 0," \
  "unsupported('no source says what it does': quant_scale, block_size, amax_output),"

const Define<NpuQuantMmReduceScatter> kQuantMatmulReduceScatter({
    .contract = ANYPU_QUANTIZED_ROWS_CONTRACT "reduce_op = 'sum'",
    .prepare = [](const auto& a) -> Outputs {
      const Output product = own_quantized_product(a);
      return {own_rows_of(product.shape, a.world_size, product.dtype), Output::known(Tensor())};
    },
    .reference = [](const auto& a) -> Tensors {
      const auto [x, weight] = factors_of_rows(a.input, a.x1_scale, a);
      return {communication::sum_of_own_rows(*a.call.group, products::multiply(x, weight, a.bias))};
    },
});

const Define<NpuAllGatherQuantMm> kAllGatherQuantMatmul({
    .contract = ANYPU_QUANTIZED_ROWS_CONTRACT "gather_index = 0",
    .prepare = [](const auto& a) -> Outputs {
      Output product = own_quantized_product(a), gathered = Output::like(a.input);
      product.shape[0] = gathered.shape[0] = product.shape[0] * a.world_size;
      if (!a.gather_output) gathered.shape = {0};
      return {product, gathered, Output::known(Tensor())};
    },
    // A rank's blocks of scales need not end where the next rank's begin, so each has a product of its own.
    .compute =
        [](const auto& a, Results out) {
          const auto of_all_ranks = [&](const Tensor& own) {
            return communication::gather_rows(*a.call.group, own.unsqueeze(0));
          };
          const Tensor rows = of_all_ranks(a.input);
          // One scale for the whole factor is not gathered.
          const bool gathers_scales =
              a.x1_scale.defined() && (a.x1_scale.dim() > 1 || a.x1_scale.numel() > 1);
          const Tensor scales = gathers_scales ? of_all_ranks(a.x1_scale) : Tensor();
          for (int64_t rank = 0, count = a.input.size(0); rank < a.world_size; ++rank) {
            const auto [x, weight] =
                factors_of_rows(rows[rank], gathers_scales ? scales[rank] : a.x1_scale, a);
            out[0].narrow(0, rank * count, count).copy_(products::multiply(x, weight, a.bias));
          }
          if (a.gather_output) out[1].copy_(rows.flatten(0, 1));
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
