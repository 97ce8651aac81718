// Dropout whose mask has one bit for each element.

#include "vendor_ops/cores/attention/dropout.h"

#include <ATen/ops/empty.h>

#include "vendor_ops/tensor/schemas.h"

namespace anypu::vendor_ops {
namespace {

void check_drop_share(double p) {
  ANYPU_EXPECT(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
}

void check_dropout_mask(const Tensor& values, const Tensor& mask, double p) {
  check_drop_share(p);
  ANYPU_EXPECT(mask.sym_numel() * 8 >= values.sym_numel(), "mask has ", mask.sym_numel(),
               " bytes, but there are ", values.sym_numel(), " elements");
}

Tensor drop_by_mask(const Tensor& values, const Tensor& mask, double p) {
  const Tensor factors =
      attention::dropout_factors({}, mask.cpu().contiguous(), 1 - p, 0, {1, 1, values.numel()}, {0, 0, 1})
          .view(values.sizes())
          .to(values.device());
  return (values * factors).masked_fill_(factors == 0, 0);
}

const Define<PrivateNpuDropout> kBitDropout({
    .contract = "input: float[*all] -> like(input), uint8[bytes]",
    .check =
        [](const auto& a, Sizes& sizes) {
          check_drop_share(a.p);
          sizes.set("bytes", attention::dropout_bytes(sizes["all"]));
        },
    .draws = [](const auto&) { return true; },
    .reference = [](const auto& a) -> Tensors {
      const Tensor mask = attention::dropout_bits(a.call.numbers, 1 - a.p, a.input.numel());
      return {drop_by_mask(a.input, mask, a.p), mask};
    },
    .gradient = "npu_dropout_backward(grad_output=grad[0], mask=result[1]) -> input",
});

const Define<NpuDropoutDoMask> kDropoutByMask({
    .contract = "input: float[*all], mask: uint8[*bytes] -> like(input), like(mask)",
    .check = [](const auto& a, Sizes&) { check_dropout_mask(a.input, a.mask, a.p); },
    .reference = [](const auto& a) -> Tensors { return {drop_by_mask(a.input, a.mask, a.p), a.mask}; },
    .gradient = "npu_dropout_backward(grad_output=grad[0]) -> input",
});

const Define<NpuDropoutBackward> kBitDropoutBackward({
    .contract = "grad_output: float[*all], mask: uint8[*bytes] -> like(grad_output)",
    .check = [](const auto& a, Sizes&) { check_dropout_mask(a.grad_output, a.mask, a.p); },
    .reference = [](const auto& a) -> Tensors { return {drop_by_mask(a.grad_output, a.mask, a.p)}; },
});

Outputs prepare_dropout_mask(c10::IntArrayRef size, double p) {
  check_drop_share(p);
  for (const int64_t length : size) ANYPU_EXPECT(length >= 0, "size cannot be negative, but is ", size);
  return {Output::tensor({attention::dropout_bytes(c10::multiply_integers(size))}, at::kByte)};
}

// A card makes it on a second stream, and whatever takes the mask waits for that. Here it is on the caller's.
const Define<PrivateNpuDropoutGenMaskTensor> kSeededDropoutMask({
    .prepare = [](const auto& a) { return prepare_dropout_mask(a.size, a.p); },
    .reference = [](const auto& a) -> Tensors {
      const npu::RandomDraw named{static_cast<uint64_t>(a.seed), static_cast<uint64_t>(a.offset)};
      return {attention::dropout_bits(npu::resolve(named), 1 - a.p, c10::multiply_integers(a.size))};
    },
});

// A launch needs a tensor that names its device.
const Define<AnypuDrawDropoutBits> kDrawnDropoutBits({
    .prepare = [](const auto& a) { return prepare_dropout_mask(a.size, a.p); },
    .draws = [](const auto&) { return true; },
    .reference = [](const auto& a) -> Tensors {
      return {attention::dropout_bits(a.call.numbers, 1 - a.p, c10::multiply_integers(a.size))};
    },
});

const Define<NpuDropoutGenMask> kDrawnDropoutMask({
    .draws = [](const auto&) { return true; },
    .compose = [](const NpuDropoutGenMask& a) -> Tensors {
      const Tensor beside = at::empty({0}, at::device(a.device.toDevice()));
      return {a.call.call("anypu::draw_dropout_bits", {{"beside", beside}})[0].toTensor()};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
