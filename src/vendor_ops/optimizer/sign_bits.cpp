// Element 8b + i is bit i of byte b, and is set unless the element is negative.

#include <ATen/ops/arange.h>

#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

Tensor bit_places(const Tensor& like) { return at::arange(8, like.options().dtype(at::kByte)); }

c10::SymDimVector sign_rows(const Call& call, const Tensor& input, const c10::SymInt& count,
                            at::ScalarType signs) {
  ANYPU_EXPECT(call, input.dim() == 1, "the input must have 1 dimension, but has the shape ",
               input.sym_sizes());
  ANYPU_EXPECT_OR(kType, call, signs == at::kHalf || signs == at::kFloat,
                  "the signs must be float16 or float32, but are ", signs);
  const int64_t rows = call.integer("size");
  ANYPU_EXPECT(call, rows > 0 && count % rows == 0, "size must be positive and divide ", count, ", but is ",
               rows);
  return {rows, count / rows};
}

Values prepare_pack(const Call& call) {
  const Tensor x = call.tensor("self");
  return {allocate(x, sign_rows(call, x, (x.sym_numel() + 7) / 8, x.scalar_type()), at::kByte)};
}

void compute_pack(const Call& call) {
  const Tensor x = call.tensor("self");
  const Tensor bits = call.result(0).new_zeros({call.result(0).numel(), 8});
  bits.flatten().narrow(0, 0, x.numel()).copy_(x >= 0);
  call.result(0).flatten().copy_(bits.bitwise_left_shift_(bit_places(x)).sum(1));
}

Values prepare_unpack(const Call& call) {
  const Tensor bytes = call.tensor("input");
  ANYPU_EXPECT_OR(kType, call, bytes.scalar_type() == at::kByte, "the input must be uint8, but is ",
                  bytes.scalar_type());
  const at::ScalarType dtype = call.dtype("dtype");
  return {allocate(bytes, sign_rows(call, bytes, bytes.sym_numel() * 8, dtype), dtype)};
}

void compute_unpack(const Call& call) {
  const Tensor bytes = call.tensor("input");
  const Tensor bits = bytes.unsqueeze(1).bitwise_right_shift(bit_places(bytes)).bitwise_and_(1);
  call.result(0).view(bits.sizes()).copy_(bits).mul_(2).sub_(1);
}

const Define kSignBitsPack({
    .schema = "npu_sign_bits_pack(Tensor self, int size) -> Tensor",
    .prepare = prepare_pack,
    .compute = compute_pack,
});

const Define kSignBitsUnpack({
    .schema = "npu_sign_bits_unpack(Tensor input, int size, ScalarType dtype) -> Tensor",
    .prepare = prepare_unpack,
    .compute = compute_unpack,
});

}  // namespace
}  // namespace anypu::vendor_ops
