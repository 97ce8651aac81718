// Products before or after an exchange that trades a split of the rows for one of the columns.

#include "vendor_ops/comm/group_size.h"
#include "vendor_ops/comm/schemas.h"
#include "vendor_ops/cores/communication.h"
#include "vendor_ops/cores/expectations.h"
#include "vendor_ops/cores/products.h"
#include "vendor_ops/cores/quantization.h"

namespace anypu::vendor_ops {
namespace {

// The vendor's numbers for `x1_quant_mode`.
enum TradedScaling : int64_t { kGivenForTokens = 3, kGivenExponents = 6, kFoundForTokens = 7 };

// From [rows, width] to [rows / ranks, ranks * width].
Tensor with_all_columns(const Group& group, const Tensor& x, int64_t ranks) {
  return communication::exchange_rows(group, codes::as_plain(x).unflatten(0, {ranks, x.size(0) / ranks}))
      .transpose(0, 1)
      .flatten(1, 2)
      .view(x.scalar_type());
}

// From [rows, columns] to [ranks * rows, columns / ranks].
Tensor with_all_rows(const Group& group, const Tensor& x, int64_t ranks) {
  return communication::exchange_rows(group, x.unflatten(1, {ranks, x.size(1) / ranks}).transpose(0, 1))
      .flatten(0, 1);
}

template <typename Arguments>
void check_trade(const Arguments& a, const c10::SymInt& divided, const c10::SymInt& columns,
                 c10::IntArrayRef axes) {
  expect_group_size("world_size", a.world_size, a.hcom);
  ANYPU_EXPECT(divided % a.world_size == 0, "world_size ", a.world_size, " must divide ", divided);
  ANYPU_EXPECT(a.all2all_axes.empty() || axes == a.all2all_axes, "all2all_axes must be ", axes);
  expect_shape("bias", a.bias, {{columns}});
}

template <typename Arguments>
Outputs outputs_of_exchange_first(const Arguments& a, const Factor& weight, at::ScalarType dtype) {
  check_trade(a, a.x1.sym_size(0), weight.outer(), {-2, -1});
  const c10::SymInt rows = a.x1.sym_size(0) / a.world_size;
  return {Output::tensor({rows, weight.outer()}, dtype),
          a.all2all_out_flag ? Output::tensor({rows, a.x1.sym_size(1) * a.world_size}, a.x1.scalar_type())
                             : Output::known(Tensor())};
}

template <typename Arguments>
Outputs outputs_of_product_first(const Arguments& a, c10::SymIntArrayRef product, at::ScalarType dtype) {
  check_trade(a, product[1], product[1], {-1, -2});
  return {Output::tensor({product[0] * a.world_size, product[1] / a.world_size}, dtype)};
}

template <typename Arguments>
Tensor plain_product(const Tensor& x, const Arguments& a) {
  const Tensor product = as_float(x).mm(as_float(a.x2));
  return a.bias.defined() ? product.add_(a.bias) : product;
}

const Define<NpuAllToAllMatmul> kAllToAllMatmul({
    .contract = "x1: float16|bfloat16[rows, width], x2: x1[world_size*width, columns], bias: x1|float32",
    .prepare =
        [](const auto& a) {
          return outputs_of_exchange_first(a, Factor(Factor::kRight, "x2", a.x2), a.x1.scalar_type());
        },
    .reference = [](const auto& a) -> Tensors {
      const Tensor x = with_all_columns(*a.call.group, a.x1, a.world_size);
      return {plain_product(x, a), x};
    },
});

const Define<NpuMatmulAllToAll> kMatmulAllToAll({
    .contract = "x1: float16|bfloat16[rows, inner], x2: x1[inner, columns], bias: x1|float32",
    .prepare =
        [](const auto& a) {
          return outputs_of_product_first(a, {a.x1.sym_size(0), a.x2.sym_size(1)}, a.x1.scalar_type());
        },
    .reference = [](const auto& a) -> Tensors {
      return {with_all_rows(*a.call.group, plain_product(a.x1, a).to(a.x1.scalar_type()), a.world_size)};
    },
});

template <typename Arguments>
Factor traded_weight(const Arguments& a) {
  return Factor(Factor::kRight, "x2", a.x2, a.x2_dtype)
      .scale_by("x2_scale", a.x2_scale, a.x2_scale_dtype, products::blocks_of(a.group_sizes).second);
}

template <typename Arguments>
at::ScalarType traded_dtype(const Arguments& a) {
  return codes::named("y_dtype", a.y_dtype == -1 ? std::nullopt : a.y_dtype, "float32|float16|bfloat16")
      .torch;
}

#define ANYPU_QUANTIZED_TRADE_CONTRACT                                                                 \
  "x1: any[rows, width], x2: any[inner, columns], x2_scale = given, bias: float, common_quant_mode = " \
  "0|None,"                                                                                            \
  "comm_quant_dtype = -1|None, unsupported('no source says what it does': common_scale, x1_offset, "   \
  "x2_offset),"

Factor left_factor_of(const NpuQuantMatmulAllToAll& a) {
  return Factor(Factor::kLeft, "x1", a.x1, a.x1_dtype)
      .scale_by("x1_scale", a.x1_scale, a.x1_scale_dtype, products::blocks_of(a.group_sizes).first);
}

const Define<NpuQuantMatmulAllToAll> kQuantMatmulAllToAll({
    .contract = ANYPU_QUANTIZED_TRADE_CONTRACT "x1_scale = given",
    .prepare =
        [](const auto& a) {
          return outputs_of_product_first(a, products::shape_of(left_factor_of(a), traded_weight(a)),
                                          traded_dtype(a));
        },
    .reference = [](const auto& a) -> Tensors {
      const Tensor product = products::multiply(left_factor_of(a), traded_weight(a), a.bias);
      return {with_all_rows(*a.call.group, product.to(traded_dtype(a)), a.world_size)};
    },
});

const Dtype& dtype_after_exchange(const NpuAllToAllQuantMatmul& a) {
  return codes::named("x1_quant_dtype", a.x1_quant_dtype, "float8_e5m2|float8_e4m3fn|int8");
}

Outputs prepare_quantized_trade(const NpuAllToAllQuantMatmul& a) {
  const Factor x(Factor::kLeft, "x1", a.x1, a.x1_dtype), weight = traded_weight(a);
  const Outputs outputs = outputs_of_exchange_first(a, weight, traded_dtype(a));
  const int64_t mode = a.x1_quant_mode.value_or(kFoundForTokens);
  ANYPU_EXPECT(x.inner() * a.world_size == weight.inner(), "x2 must have ", x.inner() * a.world_size,
               " rows, but has ", weight.inner());
  ANYPU_EXPECT(
      x.is_quantized() == (mode != kFoundForTokens) && weight.has_exponents() == (mode == kGivenExponents),
      "x1_quant_mode=7 is for half precision, 3 for quantized values, and 6 for those with exponents");
  if (mode == kFoundForTokens) {
    ANYPU_EXPECT_SUPPORTED(!a.x1_scale.defined(),
                           "x1_scale is not supported with x1_quant_mode=7: no source says what it does");
    ANYPU_EXPECT_OR(kType, weight.is_integer() == (dtype_after_exchange(a).name == "int8"),
                    "x1_quant_dtype does not go with x2 of ", weight.dtype().name);
    return outputs;
  }
  products::check_dtypes(x, weight);
  ANYPU_EXPECT(a.x1_scale.defined() && (mode != kGivenExponents || x.inner() % 64 == 0),
               "x1 needs x1_scale, and with exponents a width that is a multiple of 64");
  expect_shape("x1_scale", a.x1_scale,
               {mode == kGivenExponents ? c10::SymDimVector{x.outer(), x.inner() / 64, 2}
                                        : c10::SymDimVector{outputs[0].shape[0]}});
  return outputs;
}

const Define<NpuAllToAllQuantMatmul> kAllToAllQuantMatmul({
    .contract = ANYPU_QUANTIZED_TRADE_CONTRACT "x1_quant_mode = 7|3|6|None",
    .prepare = prepare_quantized_trade,
    .reference = [](const auto& a) -> Tensors {
      const int64_t mode = a.x1_quant_mode.value_or(kFoundForTokens);
      const Tensor rows = with_all_columns(*a.call.group, a.x1, a.world_size);
      quantization::Quantized x{rows, a.x1_scale};
      if (mode == kFoundForTokens) x = quantization::by_rows(rows, dtype_after_exchange(a));
      if (mode == kGivenExponents)
        x.scales = with_all_columns(*a.call.group, codes::as_plain(a.x1_scale), a.world_size);
      Factor left(Factor::kLeft, "x1", x.values, mode == kFoundForTokens ? std::nullopt : a.x1_dtype);
      return {products::multiply(left.scale_by("x1_scale", x.scales), traded_weight(a), a.bias), rows};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
