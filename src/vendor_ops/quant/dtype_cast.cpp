#include "anypu/hifloat8.h"
#include "vendor_ops/cores/codes.h"
#include "vendor_ops/quant/schemas.h"

namespace anypu::vendor_ops {
namespace {

bool is_hifloat8(int64_t code) { return find_dtype(code) == find_dtype("hifloat8"); }

bool has_four_bits(std::optional<int64_t> code) {
  const Dtype* dtype = code ? find_dtype(*code) : nullptr;
  return dtype != nullptr && dtype->bits == 4;
}

// From and to what. Values of 4 bits lie in uint8 here, also those of int4.
std::pair<const Dtype&, const Dtype&> ends_of(const AnypuCastFourBits& a) {
  constexpr std::string_view kFloat4 = "float4_e2m1fn_x2|float4_e1m2fn_x2";
  constexpr std::string_view kWider = "float32|float16|bfloat16|hifloat8|float8_e4m3fn|float8_e5m2";
  const int64_t from = a.input_dtype.value_or(static_cast<int64_t>(a.input.scalar_type()));
  if (a.dtype == find_dtype("int4")->code)
    return {codes::named("for int4, input", from, "int32"), codes::int4_in(at::kByte)};
  const bool narrows = has_four_bits(a.dtype);
  return {codes::named("input", from, narrows ? kWider : kFloat4),
          codes::named("dtype", a.dtype, narrows ? kFloat4 : kWider)};
}

const Define<AnypuCastFourBits> kCastFourBits({
    .contract = "input: any[+values]",
    .prepare = [](const auto& a) -> Outputs {
      const auto [from, to] = ends_of(a);
      ANYPU_EXPECT_OR(kType, a.input.scalar_type() == from.stored(),
                      "input_dtype says that input is a tensor of ", from.stored(), ", but it is one of ",
                      a.input.scalar_type());
      c10::SymDimVector shape(a.input.sym_sizes());
      shape.back() *= from.per_element();
      return {codes::output(shape, to)};
    },
    .reference = [](const auto& a) -> Tensors {
      const auto [from, to] = ends_of(a);
      // Integers wrap around, as in other casts.
      if (to.name == "int4") return {codes::pack(a.input.bitwise_and(15), 4)};
      return {codes::encode(codes::decode(a.input, from), to)};
    },
});

Tensors cast_dtype(const NpuDtypeCast& a) {
  if (has_four_bits(a.dtype) || has_four_bits(a.input_dtype))
    return {a.call.call("anypu::cast_four_bits", {})[0].toTensor()};
  Tensor values = a.input;
  if (a.input_dtype && is_hifloat8(*a.input_dtype)) {
    values = hifloat8::decode(a.input);
  } else if (a.input_dtype) {
    torch_dtype(*a.input_dtype, "input_dtype");
  }
  if (!is_hifloat8(a.dtype))
    return {values.to(torch_dtype(a.dtype, "dtype"), /*non_blocking=*/false, /*copy=*/true)};
  const at::ScalarType type = values.scalar_type();
  ANYPU_EXPECT_OR(kType, type == at::kFloat || type == at::kHalf || type == at::kBFloat16,
                  "for hifloat8, input must be float16, bfloat16 or float32, but is ", type);
  return {hifloat8::encode(values)};
}

Facts cast_facts(const NpuDtypeCast& a) {
  const auto is_narrow = [](int64_t code) {
    const Dtype* dtype = find_dtype(code);
    return dtype != nullptr && dtype->name.find("float8") != std::string_view::npos;
  };
  const int64_t from = a.input_dtype.value_or(static_cast<int64_t>(a.input.scalar_type()));
  return {{"has_one_byte_float", fact(is_narrow(from) || is_narrow(a.dtype))}};
}

const Define<NpuDtypeCast> kDtypeCast({.contract = "input: any as input_dtype, dtype: any",
                                       .facts = cast_facts,
                                       .compose = cast_dtype});

// MindSpeed names it as it is imported.
const Define<PrivateNpuDtypeCast> kPlainCast({
    .compose = [](const auto& a) -> Tensors {
      return {a.input.to(torch_dtype(a.dtype, "dtype"), /*non_blocking=*/false, /*copy=*/true)};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
