#include "vendor_ops/cores/codes.h"
#include "vendor_ops/framework/registry.h"
#include "vendor_ops/probes/schemas.h"

namespace anypu::vendor_ops {
namespace {

const Define<ProbeShifted> kShifted({
    .contract = "input: float[width], offsets: index[times] -> input[times, width]",
    .reference = [](const auto& a) -> Tensors {
      return {a.input + a.offsets.to(a.input.device()).unsqueeze(1)};
    },
});

Output list_like(const Tensors& tensors) {
  Outputs members;
  for (const Tensor& tensor : tensors) members.push_back(Output::like(tensor));
  return Output::list(members);
}

const Define<ProbeProducts> kProducts({
    .contract = "shared: float[width], factors: shared[rows, width]",
    .prepare = [](const auto& a) -> Outputs { return {list_like(a.factors)}; },
    .reference =
        [](const auto& a) {
          Tensors products;
          for (const Tensor& factor : a.factors) products.push_back(as_float(factor).sin() * a.shared);
          return products;
        },
    .gradient = "products_backward(grads=grad[0]) -> factors, shared",
});

const Define<ProbeProductsBackward> kProductsBackward({
    .contract = "shared: float[width], factors: shared[rows, width], grads: like(factors)",
    .prepare = [](const auto& a) -> Outputs { return {list_like(a.factors), Output::like(a.shared)}; },
    .reference =
        [](const auto& a) {
          return derive_gradients(a.call, ProbeProducts::kSchema, {"factors", "shared"}, a.grads);
        },
});

// Returns the old total, by way of the workspace, and the argument itself.
const Define<ProbeAccumulate> kAccumulate({
    .contract = "total: float32[count], values: like(total) -> like(total)",
    .workspace = [](const auto& a) { return a.scratch + static_cast<int64_t>(a.total.nbytes()); },
    .compute =
        [](const auto& a, Results out) {
          const Tensor old = a.call.workspace.narrow(0, 0, a.total.nbytes()).view(at::kFloat).copy_(a.total);
          a.total.add_(a.values);
          out[0].copy_(old);
        },
});

const Define<ProbeDoubleInPlace> kDouble({
    .contract = "input: float[*all]",
    .compute = [](const auto& a, Results) { a.input.mul_(2); },
});

const Define<ProbeOnThe950> kOnThe950({
    .contract = "input: float[*all] -> like(input)",
    .reference = [](const auto& a) -> Tensors { return {a.input}; },
});

const Define<ProbeCodes> kCodes({
    .contract = "input: uint8|uint1|float4_e2m1fn_x2[*rows, count] as input_dtype -> uint8[*rows, count]",
    .reference = [](const auto& a) -> Tensors {
      return {codes::unpack(a.input, a.input_dtype ? find_dtype(*a.input_dtype)->bits : 8)};
    },
});

}  // namespace

extern "C" void register_probes() { register_operators(); }

}  // namespace anypu::vendor_ops
