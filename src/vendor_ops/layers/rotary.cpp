#include "vendor_ops/cores/attention/rotation.h"
#include "vendor_ops/cores/vector/kernels.h"
#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

using attention::swap_pairs;

// The tables are rounded to the input's dtype first, as the vendor's are.
Tensor cosine(const auto& a) { return a.r1.to(a.input.scalar_type()); }
Tensor sine(const auto& a) { return a.r2.to(a.input.scalar_type()); }
// The input's gradient is the same operator on the output's, with this in place of the sine.
Tensor backward_sine(const auto& a) {
  return swap_pairs(sine(a), a.rotary_mode == "interleave", /*negate_both=*/true);
}

Values rotary_backward(const NpuRotaryMul& a, const Values& /*results*/, const Values& grads) {
  ANYPU_EXPECT_SUPPORTED(!a.rotate.defined(), "npu_rotary_mul has no gradient when it is given rotate");
  if (a.r1.requires_grad() || a.r2.requires_grad()) {
    return a.call.call("npu::npu_rotary_mul_backward", {{"grad", grads[0]}});
  }
  return {a.call.call("npu::npu_rotary_mul", {{"input", grads[0]}, {"r2", backward_sine(a)}})[0], {}, {}};
}

const Define<NpuRotaryMul> kRotary({
    .contract =
        R"(input: float[*rows, 2*pairs], r1: any[broadcast(rows), 2*pairs], r2: any[broadcast(rows), 2*pairs],
                   rotary_mode = 'half'|'interleave', split(rows) -> like(input)
                   when rotate = None
                   otherwise, rotate: any[2*pairs, 2*pairs])",
    .facts = [](const auto& a) -> Facts {
      return {{"half_bytes", fact(a.input.size(-1) / 2 * a.input.element_size())}};
    },
    .reference = [](const auto& a) -> Tensors {
      const Tensor x = as_float(a.input);
      const Tensor turned =
          a.rotate.defined() ? x.matmul(as_float(a.rotate)) : swap_pairs(x, a.rotary_mode == "interleave");
      return {x * cosine(a) + turned * sine(a)};
    },
    .fast =
        [](const auto& a, Results out) {
          return !a.rotate.defined() &&
                 cpu::rotary(a.input, cosine(a), sine(a), a.rotary_mode == "interleave", out[0]);
        },
    .gradient = "grad[0], input, r1, r2, rotate -> input, r1, r2",
    .backward = rotary_backward,
});

bool fast_rotary_backward(const NpuRotaryMulBackward& a, Results out) {
  const Tensor rounded = a.grad.to(a.input.scalar_type());
  if (!cpu::rotary(rounded, cosine(a), backward_sine(a), a.rotary_mode == "interleave", out[0])) return false;
  const Tensor grad = as_float(a.grad);
  out[1].copy_((grad * a.input).sum_to_size(a.r1.sizes()));
  out[2].copy_((grad * swap_pairs(a.input, a.rotary_mode == "interleave")).sum_to_size(a.r2.sizes()));
  return true;
}

const Define<NpuRotaryMulBackward> kRotaryBackward({
    .contract =
        R"(input: float[*rows, 2*pairs], r1: any[broadcast(rows), 2*pairs], r2: any[broadcast(rows), 2*pairs],
                   grad: any[*rows, 2*pairs], rotary_mode = 'half'|'interleave', split(rows)
                   -> like(input), input[shape(r1)], input[shape(r2)])",
    .reference =
        [](const auto& a) {
          return derive_gradients(a.call, NpuRotaryMul::kSchema, {"input", "r1", "r2"}, a.grad);
        },
    .fast = fast_rotary_backward,
});

}  // namespace
}  // namespace anypu::vendor_ops
