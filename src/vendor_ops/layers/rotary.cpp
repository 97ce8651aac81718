#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>

#include "vendor_ops/cores/vector/kernels.h"
#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

bool is_interleaved(const Call& call) { return call.text("rotary_mode") == "interleave"; }

// Turns each pair (a, b) into (-b, a), or into (-b, -a).
Tensor swap_pairs(const Tensor& x, bool interleaved, bool negate_both = false) {
  const c10::SymInt half = x.sym_size(-1) / 2;
  const Tensor pairs = interleaved ? x.unflatten_symint(-1, {half, 2}) : x.unflatten_symint(-1, {2, half});
  const int64_t axis = interleaved ? -1 : -2;
  const Tensor first = pairs.narrow(axis, 0, 1);
  return at::cat({-pairs.narrow(axis, 1, 1), negate_both ? -first : first}, axis).flatten(-2);
}

Tensor checked_rotary_input(const Call& call) {
  Tensor x = call.floating("self");
  ANYPU_EXPECT(call, is_interleaved(call) || call.text("rotary_mode") == "half",
               "rotary_mode must be 'half' or 'interleave', but is '", call.text("rotary_mode"), "'");
  ANYPU_EXPECT(call, x.dim() > 0 && x.sym_size(-1) % 2 == 0,
               "the last dimension must be even, but the shape is ", x.sym_sizes());
  for (const char* name : {"r1", "r2"}) {
    const Tensor table = call.tensor(name);
    ANYPU_EXPECT(call,
                 table.dim() > 0 && table.sym_size(-1) == x.sym_size(-1) &&
                     at::is_expandable_to(table.sym_sizes(), x.sym_sizes()),
                 name, " must have the input's full width and broadcast to its shape ", x.sym_sizes(),
                 ", but has the shape ", table.sym_sizes());
  }
  return x;
}

// The tables are rounded to the input's dtype first, as the vendor's are.
Tensor rotary_table(const Call& call, const char* name) {
  return call.tensor(name).to(call.tensor("self").scalar_type());
}

void turn(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, const Tensor& y) {
  if (cpu::has_dense_rows(x) && cpu::has_dense_rows(cos) && cpu::has_dense_rows(sin)) {
    return cpu::rotary(x, cos, sin, interleaved, y);
  }
  const Tensor wide = as_float(x);
  y.copy_(wide * cos + swap_pairs(wide, interleaved) * sin);
}

// The input's gradient is the same operator on the output's, with this in place of the sine.
Tensor backward_sine(const Call& call) {
  return swap_pairs(rotary_table(call, "r2"), is_interleaved(call), /*negate_both=*/true);
}

Values prepare_rotary(const Call& call) {
  const Tensor x = checked_rotary_input(call);
  if (call.tensor("rotate").defined()) call.expect_shape("rotate", {x.sym_size(-1), x.sym_size(-1)});
  return {allocate(x)};
}

void compute_rotary(const Call& call) {
  const Tensor x = call.tensor("self");
  const Tensor cos = rotary_table(call, "r1");
  const Tensor sin = rotary_table(call, "r2");
  const Tensor rotate = call.tensor("rotate");
  if (!rotate.defined()) return turn(x, cos, sin, is_interleaved(call), call.result(0));
  const Tensor wide = as_float(x);
  call.result(0).copy_(wide * cos + wide.matmul(as_float(rotate)) * sin);
}

Values rotary_gradient(const Call& call, const std::vector<Tensor>& grads) {
  call.expect_absent({"rotate"}, "that form has no gradient");
  if (call.tensor("r1").requires_grad() || call.tensor("r2").requires_grad()) {
    return call.call("npu::npu_rotary_mul_backward", {{"grad", grads[0]}});
  }
  Values values = call.call("npu::npu_rotary_mul", {{"self", grads[0]}, {"r2", backward_sine(call)}});
  values.resize(3);
  return values;
}

const Define kRotary({
    .schema =
        "npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) "
        "-> Tensor",
    .prepare = prepare_rotary,
    .compute = compute_rotary,
    .gradient = {.towards = {"self", "r1", "r2"},
                 .keeps = {"self", "r1", "r2", "rotate"},
                 .backward = rotary_gradient},
});

Values prepare_rotary_backward(const Call& call) {
  const Tensor x = checked_rotary_input(call);
  call.expect_shape("grad", x.sym_sizes());
  return {allocate(x), allocate(x, call.tensor("r1").sym_sizes()),
          allocate(x, call.tensor("r2").sym_sizes())};
}

void compute_rotary_backward(const Call& call) {
  const Tensor x = call.tensor("self");
  const Tensor grad = call.tensor("grad");
  turn(grad.to(x.scalar_type()), rotary_table(call, "r1"), backward_sine(call), is_interleaved(call),
       call.result(0));
  const Tensor wide = as_float(grad);
  call.result(1).copy_((wide * x).sum_to_size(call.result(1).sizes()));
  call.result(2).copy_((wide * swap_pairs(x, is_interleaved(call))).sum_to_size(call.result(2).sizes()));
}

const Define kRotaryBackward({
    .schema =
        "npu_rotary_mul_backward(Tensor grad, Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') "
        "-> (Tensor, Tensor, Tensor)",
    .prepare = prepare_rotary_backward,
    .compute = compute_rotary_backward,
});

}  // namespace
}  // namespace anypu::vendor_ops
