// Activations that split a dimension in two, and gate one half with the other.

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "vendor_ops/cores/vector/kernels.h"
#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

int64_t split_dim(const Call& call) {
  return c10::maybe_wrap_dim(call.integer("dim"), call.tensor("self").dim(), /*wrap_scalar=*/false);
}

c10::SymDimVector halved_shape(const Call& call) {
  c10::SymDimVector shape(call.floating("self").sym_sizes());
  c10::SymInt& size = shape[split_dim(call)];
  ANYPU_EXPECT(call, size % 2 == 0, "the size along dim must be even, but is ", size);
  size = size / 2;
  return shape;
}

struct Halves {
  Halves(const Call& call, const Tensor& whole) {
    const int64_t dim = split_dim(call);
    const int64_t half = whole.size(dim) / 2;
    const bool gate_first = !call.takes("activate_left") || call.flag("activate_left");
    gate = whole.narrow(dim, gate_first ? 0 : half, half);
    value = whole.narrow(dim, gate_first ? half : 0, half);
  }
  Tensor gate;
  Tensor value;
};

Values prepare_gated_backward(const Call& call) {
  call.expect_shape("grad_output", halved_shape(call));
  call.floating("grad_output");
  return {allocate(call.tensor("self"))};
}

void compute_swiglu(const Call& call) {
  const Tensor input = call.tensor("self");
  if (cpu::is_dense(input)) return cpu::swiglu(input, split_dim(call), call.result(0));
  const Halves x(call, as_float(input));
  call.result(0).copy_(x.gate * x.gate.sigmoid() * x.value);
}

void compute_swiglu_backward(const Call& call) {
  const Tensor input = call.tensor("self");
  const Tensor grad = call.tensor("grad_output");
  if (cpu::is_dense(input)) return cpu::swiglu_backward(grad, input, split_dim(call), call.result(0));
  const Halves x(call, as_float(input));
  const Halves dx(call, call.result(0));
  const Tensor opening = x.gate.sigmoid();
  const Tensor passed = grad * opening;
  dx.gate.copy_(passed * x.value * (1 + x.gate * (1 - opening)));
  dx.value.copy_(passed * x.gate);
}

Values swiglu_gradient(const Call& call, const std::vector<Tensor>& grads) {
  return call.call("npu::npu_swiglu_backward", {{"grad_output", grads[0]}});
}

const Define kSwiglu({
    .schema = "npu_swiglu(Tensor self, int dim=-1) -> Tensor",
    .prepare = [](const Call& call) -> Values { return {allocate(call.tensor("self"), halved_shape(call))}; },
    .compute = compute_swiglu,
    .gradient = {.towards = {"self"}, .keeps = {"self"}, .backward = swiglu_gradient},
});

const Define kSwigluBackward({
    .schema = "npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor",
    .prepare = prepare_gated_backward,
    .compute = compute_swiglu_backward,
});

const char* gelu_form(const Call& call) {
  const int64_t form = call.integer("approximate");
  ANYPU_EXPECT(call, form == 0 || form == 1, "approximate must be 0 (erf) or 1 (tanh), but is ", form);
  return form == 1 ? "tanh" : "none";
}

Values prepare_geglu(const Call& call) {
  gelu_form(call);
  const Tensor product = allocate(call.tensor("self"), halved_shape(call));
  return {product, allocate(product)};
}

void compute_geglu(const Call& call) {
  const Halves x(call, as_float(call.tensor("self")));
  const Tensor activation = at::gelu(x.gate, gelu_form(call));
  call.result(0).copy_(activation * x.value);
  call.result(1).copy_(activation);
}

Values prepare_geglu_grad(const Call& call) {
  gelu_form(call);
  call.expect_shape("gelu", halved_shape(call));
  return prepare_gated_backward(call);
}

void compute_geglu_grad(const Call& call) {
  const Halves x(call, as_float(call.tensor("self")));
  const Halves dx(call, call.result(0));
  const Tensor grad = as_float(call.tensor("grad_output"));
  dx.gate.copy_(at::gelu_backward(grad * x.value, x.gate, gelu_form(call)));
  dx.value.copy_(grad * call.tensor("gelu"));
}

Values geglu_gradient(const Call& call, const std::vector<Tensor>& grads) {
  return call.call("npu::npu_geglu_grad", {{"grad_output", grads[0]}, {"gelu", call.result(1)}});
}

const Define kGeglu({
    .schema =
        "npu_geglu(Tensor self, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)",
    .prepare = prepare_geglu,
    .compute = compute_geglu,
    .gradient = {.towards = {"self"}, .keeps = {"self"}, .keeps_results = {1}, .backward = geglu_gradient},
});

const Define kGegluGrad({
    .schema = "npu_geglu_grad(Tensor grad_output, Tensor self, Tensor gelu, int dim=-1, int approximate=1, "
              "bool activate_left=False) -> Tensor",
    .prepare = prepare_geglu_grad,
    .compute = compute_geglu_grad,
});

}  // namespace
}  // namespace anypu::vendor_ops
