// Microscaling: each block of values shares one power of two.

#include <algorithm>

#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

constexpr int64_t kScaleBias = 127;
constexpr int64_t kScaleNan = 255;

struct MxFormat {
  int64_t vendor_code;
  // Bytes stand for two 4-bit values, the earlier one in the low bits.
  at::ScalarType stored;
  int64_t largest_exponent;
  double largest;
};
constexpr std::array<MxFormat, 4> kMxFormats{{{291, at::kFloat8_e5m2, 15, 57344},
                                              {292, at::kFloat8_e4m3fn, 8, 448},
                                              {296, at::kByte, 2, 6},
                                              {297, at::kByte, 0, 1.75}}};

const MxFormat& mx_format(const Call& call) {
  const int64_t code = call.integer("dst_type");
  const auto* found = std::ranges::find_if(kMxFormats, [&](const MxFormat& format) {
    return code == format.vendor_code ||
           (format.stored != at::kByte && code == static_cast<int64_t>(format.stored));
  });
  ANYPU_EXPECT_OR(
      kType, call, found != kMxFormats.end(),
      "dst_type must be float8_e5m2, float8_e4m3fn, float4_e2m1fn_x2 or float4_e1m2fn_x2, but is ", code);
  return *found;
}

int64_t mx_axis(const Call& call) {
  return c10::maybe_wrap_dim(call.integer("axis"), call.tensor("input").dim(), /*wrap_scalar=*/false);
}

Values prepare_mx_quant(const Call& call) {
  const Tensor x = call.floating("input");
  const int64_t block = call.integer("block_size");
  ANYPU_EXPECT(call, block > 0 && block % 32 == 0 && block <= 1024,
               "block_size must be a multiple of 32 up to 1024, but is ", block);
  ANYPU_EXPECT_SUPPORTED(call,
                         call.text("round_mode") == "rint" && call.integer("scale_alg") == 0 &&
                             call.real("dst_type_max") == 0 && call.real("max_low_bound") == 0,
                         "anypu has only the default round_mode, scale_alg, dst_type_max and max_low_bound");
  c10::SymDimVector scales(x.sym_sizes());
  c10::SymInt& pairs = scales[mx_axis(call)];
  pairs = (pairs + (2 * block - 1)) / (2 * block);
  scales.emplace_back(2);

  const at::ScalarType stored = mx_format(call).stored;
  c10::SymDimVector shape(x.sym_sizes());
  if (stored == at::kByte) {
    ANYPU_EXPECT(call, shape.back() % 2 == 0, "4-bit types need an even last dimension, but it is ",
                 shape.back());
    shape.back() = shape.back() / 2;
  }
  return {allocate(x, shape, stored), allocate(x, scales, at::kByte)};
}

Tensor pack_four_bits(const Tensor& values, const MxFormat& format) {
  const Tensor size = values.abs().nan_to_num(0);
  // e1m2 has even steps. Those of e2m1 double at 2 and at 4.
  const Tensor steps =
      format.largest_exponent == 0 ? size * 4 : (size * 2).minimum(size + 2).minimum(size / 2 + 4);
  const Tensor codes = steps.round().to(at::kByte) + values.signbit().to(at::kByte) * 8;
  return codes.slice(-1, 0, std::nullopt, 2) + codes.slice(-1, 1, std::nullopt, 2) * 16;
}

void compute_mx_quant(const Call& call) {
  const MxFormat& format = mx_format(call);
  const int64_t axis = mx_axis(call);
  const int64_t block = call.integer("block_size");
  const Tensor x = call.tensor("input").movedim(axis, -1);
  const Tensor scales = call.result(1).movedim(axis, -2);
  c10::DimVector shape(scales.sizes());
  shape.push_back(block);
  // In float64, where scaling is exact even for subnormal inputs.
  const Tensor blocks = x.new_zeros(shape, at::kDouble);
  const Tensor values = blocks.flatten(-3).narrow(-1, 0, x.size(-1)).copy_(x);

  const Tensor peak = blocks.abs().amax(-1);
  const Tensor exponent = (std::get<1>(peak.frexp()) - (1 + format.largest_exponent))
                              .clamp_min_(-kScaleBias)
                              .masked_fill_(peak == 0, -kScaleBias);
  const Tensor broken = peak.isfinite().logical_not();
  scales.copy_((exponent + kScaleBias).masked_fill_(broken, kScaleNan));
  blocks.mul_(exponent.neg().to(at::kDouble).exp2().masked_fill_(broken, NAN).unsqueeze(-1))
      .clamp_(-format.largest, format.largest);
  const Tensor scaled = values.movedim(-1, axis);
  call.result(0).copy_(format.stored == at::kByte ? pack_four_bits(scaled, format) : scaled);
}

const Define kDynamicMxQuant({
    .schema = "npu_dynamic_mx_quant(Tensor input, *, int axis=-1, str round_mode=\"rint\", int dst_type=296, "
              "int block_size=32, int? scale_alg=0, float dst_type_max=0.0, float max_low_bound=0.0) "
              "-> (Tensor, Tensor)",
    .prepare = prepare_mx_quant,
    .compute = compute_mx_quant,
});

}  // namespace
}  // namespace anypu::vendor_ops
