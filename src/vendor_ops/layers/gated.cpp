// Activations that split a dimension in two, and gate one half with the other.

#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "vendor_ops/cores/vector/kernels.h"
#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

struct Halves {
  Halves(const Tensor& input, int64_t dim, bool gate_first) {
    const Tensor whole = as_float(input);
    const int64_t half = whole.size(dim) / 2;
    gate = whole.narrow(dim, gate_first ? 0 : half, half);
    value = whole.narrow(dim, gate_first ? half : 0, half);
  }
  Tensor gate;
  Tensor value;
};

const Define<NpuSwiglu> kSwiglu({
    .contract = R"(input: float[*before, 2*half@dim, *after], split(before, after)
                   -> input[*before, half, *after])",
    .facts = [](const auto& a) -> Facts {
      const auto from_dim = a.input.sizes().slice(c10::maybe_wrap_dim(a.dim, a.input.dim()));
      return {{"half_bytes", fact(c10::multiply_integers(from_dim) / 2 * a.input.element_size())}};
    },
    .reference = [](const auto& a) -> Tensors {
      const Halves x(a.input, a.dim, /*gate_first=*/true);
      return {x.gate * x.gate.sigmoid() * x.value};
    },
    .fast = [](const auto& a, Results out) { return cpu::swiglu(a.input, a.dim, out[0]); },
    .gradient = "npu_swiglu_backward(grad_output=grad[0]) -> input",
});

const Define<NpuSwigluBackward> kSwigluBackward({
    .contract = R"(input: float[*before, 2*half@dim, *after], grad_output: float[*before, half, *after],
                   split(before, after) -> like(input))",
    .reference =
        [](const auto& a) { return derive_gradients(a.call, NpuSwiglu::kSchema, {"input"}, a.grad_output); },
    .fast = [](const auto& a,
               Results out) { return cpu::swiglu_backward(a.grad_output, a.input, a.dim, out[0]); },
});

const char* gelu_form(int64_t approximate) { return approximate == 1 ? "tanh" : "none"; }

const Define<NpuGeglu> kGeglu({
    .contract = R"(input: float[*before, 2*half@dim, *after], approximate = 1|0, split(before, after)
                   -> input[*before, half, *after], input[*before, half, *after])",
    .reference = [](const auto& a) -> Tensors {
      const Halves x(a.input, a.dim, a.activate_left);
      const Tensor activation = at::gelu(x.gate, gelu_form(a.approximate));
      return {activation * x.value, activation};
    },
    .gradient = "npu_geglu_grad(grad_output=grad[0], gelu=result[1]) -> input",
});

// Not derived, since it must use the activation that it is given.
const Define<NpuGegluGrad> kGegluGrad({
    .contract = R"(input: float[*before, 2*half@dim, *after], grad_output: float[*before, half, *after],
                   gelu: any[*before, half, *after], approximate = 1|0, split(before, after) -> like(input))",
    .reference = [](const auto& a) -> Tensors {
      const Halves x(a.input, a.dim, a.activate_left);
      const Tensor grad = as_float(a.grad_output);
      const Tensor dgate = at::gelu_backward(grad * x.value, x.gate, gelu_form(a.approximate));
      const Tensor dvalue = grad * a.gelu;
      return {at::cat({a.activate_left ? dgate : dvalue, a.activate_left ? dvalue : dgate}, a.dim)};
    },
});

const Define<NpuGeluMul> kGeluTimesValue({
    .contract = "input: float[+rows, 2*half], approximate = 'none'|'tanh', split(rows) -> input[*rows, half]",
    .reference = [](const auto& a) -> Tensors {
      const Halves x(a.input, -1, /*gate_first=*/true);
      return {at::gelu(x.gate, a.approximate) * x.value};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
