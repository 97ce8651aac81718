#include "vendor_ops/cores/codes.h"

#include <algorithm>
#include <array>

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>

#include "anypu/hifloat8.h"
#include "base/text.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops::codes {
namespace {

using at::Tensor;

constexpr int kOffsetShift = 37, kOffsetValues = 512, kDroppedBits = 13;
constexpr int64_t kPackedMark = int64_t{1} << 46;

const Dtype* find_with_aliases(int64_t code) {
  // By name, since older releases of PyTorch lack the last.
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kAliases{
      {{"QInt8", "int8"},
       {"QUInt8", "uint8"},
       {"QInt32", "int32"},
       {"QUInt4x2", "int4"},
       {"Float4_e2m1fn_x2", "float4_e2m1fn_x2"}}};
  if (const Dtype* dtype = find_dtype(code)) return dtype;
  if (code < 0 || code >= static_cast<int64_t>(at::ScalarType::Undefined)) return nullptr;
  for (const auto& [alias, name] : kAliases) {
    if (alias == c10::toString(static_cast<at::ScalarType>(code))) return find_dtype(name);
  }
  return nullptr;
}

Tensor bit_places(const Tensor& like, int bits) {
  return at::arange(0, 8, bits, like.options().dtype(at::kByte));
}

// e1m2 has even steps. Those of e2m1 double at 2 and at 4.
bool has_even_steps(const Dtype& dtype) { return dtype.name == "float4_e1m2fn_x2"; }

Tensor four_bit_codes(const Tensor& values, const Dtype& dtype, Rounding rounding) {
  const Tensor size = values.abs().nan_to_num(0), negative = values.signbit();
  const Tensor steps = has_even_steps(dtype) ? size * 4 : (size * 2).minimum(size + 2).minimum(size / 2 + 4);
  using enum Rounding;
  const Tensor whole = rounding == kTiesAway     ? (steps + 0.5).floor()
                       : rounding == kTowardZero ? steps.floor()
                       : rounding == kDown       ? steps.ceil().where(negative, steps.floor())
                       : rounding == kUp         ? steps.floor().where(negative, steps.ceil())
                                                 : steps.round();
  return whole.to(at::kByte) + negative.to(at::kByte) * 8;
}

Tensor four_bit_values(const Tensor& nibbles, const Dtype& dtype) {
  const Tensor steps = as_float(nibbles.bitwise_and(7)), negative = as_float(nibbles >= 8);
  if (dtype.name == "int4") return steps - negative * 8;
  const Tensor size =
      has_even_steps(dtype) ? steps / 4 : (steps / 2).maximum(steps - 2).maximum(steps * 2 - 8);
  return size * (1 - negative * 2);
}

// Along a new last dimension, so any strides do.
Tensor pieces_of(const Tensor& tensor, at::ScalarType piece) { return tensor.unsqueeze(-1).view(piece); }

}  // namespace

const Dtype& named(const char* argument, std::optional<int64_t> code, std::string_view allowed) {
  const std::vector<std::string_view> names = split(allowed, '|');
  const Dtype* dtype = code ? find_with_aliases(*code) : find_dtype(names[0]);
  ANYPU_EXPECT_OR(kType, dtype != nullptr && std::ranges::count(names, dtype->name) > 0, argument,
                  " must be one of ", c10::Join(", ", names), ", but is ",
                  dtype == nullptr ? c10::str(*code) : c10::str(dtype->name));
  return *dtype;
}

const Dtype& held_by(const char* argument, const Tensor& tensor, std::optional<int64_t> code) {
  const Dtype* dtype = find_with_aliases(code.value_or(static_cast<int64_t>(tensor.scalar_type())));
  if (dtype != nullptr && dtype->torch == at::kInt) dtype = find_dtype("int4");
  ANYPU_EXPECT_OR(kType, dtype != nullptr && (dtype->bits == 4 || dtype->bits == 8 * tensor.element_size()),
                  argument, " is a tensor of ", tensor.scalar_type(),
                  ", which cannot hold the dtype that is named for it");
  return *dtype;
}

double largest(const Dtype& dtype) {
  constexpr std::array<std::pair<std::string_view, double>, 9> kLargest{{{"int8", 127},
                                                                         {"int4", 7},
                                                                         {"uint8", 255},
                                                                         {"int32", 2147483647},
                                                                         {"float8_e4m3fn", 448},
                                                                         {"float8_e5m2", 57344},
                                                                         {"hifloat8", 32768},
                                                                         {"float4_e2m1fn_x2", 6},
                                                                         {"float4_e1m2fn_x2", 1.75}}};
  for (const auto& [name, value] : kLargest) {
    if (name == dtype.name) return value;
  }
  TORCH_INTERNAL_ASSERT(false, "nothing is quantized to ", dtype.name);
}

const Dtype& int4_in(at::ScalarType byte) {
  const auto carried_by = [](at::ScalarType type) {
    Dtype dtype = *find_dtype("int4");
    dtype.packed_in = type;
    return dtype;
  };
  static const Dtype in_signed = carried_by(at::kChar), in_unsigned = carried_by(at::kByte);
  return byte == at::kChar ? in_signed : in_unsigned;
}

Rounding rounding_of(std::string_view round_mode, const Dtype& dtype) {
  const bool is_hifloat8 = dtype.name == "hifloat8", is_float4 = dtype.name.starts_with("float4");
  if (round_mode == "rint" && !is_hifloat8) return Rounding::kTiesToEven;
  if (round_mode == "round" && (is_hifloat8 || is_float4)) return Rounding::kTiesAway;
  if (round_mode == "hybrid" && is_hifloat8) return Rounding::kHybrid;
  ANYPU_EXPECT(round_mode == "floor" && is_float4, "round_mode must be ",
               is_hifloat8 ? "'round' or 'hybrid'"
               : is_float4 ? "'rint', 'round' or 'floor'"
                           : "'rint'",
               " for ", dtype.name, ", but is '", round_mode, "'");
  return Rounding::kDown;
}

Output output(c10::SymIntArrayRef shape, const Dtype& dtype) {
  Output result = Output::tensor(shape, dtype.stored());
  if (const int64_t packing = dtype.per_element(); packing > 1) {
    ANYPU_EXPECT(!shape.empty() && shape.back() % packing == 0, "a result of ", dtype.name,
                 " needs a last dimension that is a multiple of ", packing, ", but has the shape ", shape);
    result.shape.back() = shape.back() / packing;
  }
  return result;
}

Tensor pack(const Tensor& codes, int bits) {
  const Tensor groups = codes.to(at::kByte).unflatten(-1, {codes.size(-1) * bits / 8, 8 / bits});
  return groups.bitwise_left_shift(bit_places(codes, bits)).sum(-1, /*keepdim=*/false, at::kByte);
}

Tensor unpack(const Tensor& bytes, int bits) {
  return bytes.unsqueeze(-1)
      .bitwise_right_shift(bit_places(bytes, bits))
      .bitwise_and_((1 << bits) - 1)
      .flatten(-2);
}

Tensor encode(const Tensor& values, const Dtype& dtype, Rounding rounding) {
  if (dtype.bits > 8 && at::isFloatingType(dtype.torch)) return values.to(dtype.torch);
  if (dtype.name == "hifloat8") {
    const auto own =
        rounding == Rounding::kHybrid ? hifloat8::Rounding::kHybrid : hifloat8::Rounding::kTiesAway;
    return hifloat8::encode(as_float(values), own, /*saturate=*/true);
  }
  const double top = largest(dtype);
  if (dtype.name.starts_with("float")) {
    const Tensor within = values.clamp(-top, top);
    return dtype.is_packed() ? pack(four_bit_codes(within, dtype, rounding), 4) : within.to(dtype.torch);
  }
  const Tensor whole = (dtype.bits == 32 ? values.to(at::kDouble) : values)
                           .round()
                           .clamp_(dtype.torch == at::kByte ? 0 : -top - 1, top)
                           .nan_to_num_(0);
  if (!dtype.is_packed()) return whole.to(dtype.torch);
  c10::DimVector shape(values.sizes());
  shape.back() /= dtype.per_element();
  return pack(whole.to(at::kChar).bitwise_and_(15), 4).flatten().view(dtype.packed_in).view(shape);
}

Tensor decode(const Tensor& stored, const Dtype& dtype) {
  if (dtype.bits == 4) return four_bit_values(unpack(pieces_of(stored, at::kByte).flatten(-2), 4), dtype);
  if (dtype.bits == 64) return pieces_of(stored, at::kFloat).select(-1, 0);
  if (dtype.name == "hifloat8") return hifloat8::decode(stored.view(at::kByte));
  if (dtype.torch != at::kFloat8_e8m0fnu) return as_float(stored.view(dtype.torch));
  const Tensor exponents = stored.view(at::kByte);
  return as_float((exponents.to(at::kDouble) - 127).exp2_().masked_fill_(exponents == 255, NAN));
}

Tensor pack_scale(const Tensor& scale, const Tensor& offset, bool rounds) {
  Tensor bits = as_float(scale).view(at::kInt).to(at::kLong);
  if (rounds) {
    const Tensor is_odd = bits.bitwise_right_shift(kDroppedBits).bitwise_and_(1);
    const Tensor nearest = bits + is_odd + ((1 << (kDroppedBits - 1)) - 1);
    // Subnormal scales keep only their sign.
    bits = nearest.where(scale.isfinite(), bits)
               .where(bits.bitwise_and(0x7F800000) != 0, bits.bitwise_and(int64_t{0x80000000}));
  }
  bits = bits.bitwise_and(int64_t{0xFFFFE000}).bitwise_or_(kPackedMark);
  if (!offset.defined()) return bits;
  const Tensor whole = offset.round().clamp_(-kOffsetValues / 2, kOffsetValues / 2 - 1).to(at::kLong);
  return bits.bitwise_or(whole.bitwise_and(kOffsetValues - 1).bitwise_left_shift(kOffsetShift));
}

Tensor offset_in(const Tensor& packed) {
  const Tensor bits =
      packed.view(at::kLong).bitwise_right_shift(kOffsetShift).bitwise_and_(kOffsetValues - 1);
  return as_float(bits - (bits >= kOffsetValues / 2) * kOffsetValues);
}

Tensor as_plain(const Tensor& tensor) { return tensor.element_size() == 1 ? tensor.view(at::kByte) : tensor; }

}  // namespace anypu::vendor_ops::codes
