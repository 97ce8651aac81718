#include <ATen/ExpandUtils.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/mish.h>
#include <ATen/ops/mish_backward.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

constexpr double kFastGeluSlope = 1.702;

template <typename Arguments>
constexpr Operator<Arguments> kFastGeluOperator{
    .contract = "input: float[*all], split(all) -> like(input)",
    .reference = [](const Arguments& a) -> Tensors {
      const Tensor x = as_float(a.input);
      return {x * (x * kFastGeluSlope).sigmoid()};
    },
    .gradient = "npu_fast_gelu_backward(grad=grad[0]) -> input",
};

const Define<FastGelu> kFastGelu(kFastGeluOperator<FastGelu>);
const Define<NpuFastGelu> kNpuFastGelu(kFastGeluOperator<NpuFastGelu>);

const Define<NpuFastGeluBackward> kFastGeluBackward({
    .contract = "input: float[*all], grad: any[*all], split(all) -> like(input)",
    .reference =
        [](const auto& a) { return derive_gradients(a.call, NpuFastGelu::kSchema, {"input"}, a.grad); },
});

const Define<NpuGelu> kPlainGelu({
    .contract = "input: float[*all], approximate = 'none'|'tanh', split(all) -> like(input)",
    .reference = [](const auto& a) -> Tensors { return {at::gelu(as_float(a.input), a.approximate)}; },
    .gradient = "npu_gelu_backward(grad_output=grad[0]) -> input",
});

const Define<NpuGeluBackward> kPlainGeluBackward({
    .contract = R"(input: float[*all], grad_output: float[*other], approximate = 'none'|'tanh')",
    .prepare = [](const auto& a) -> Outputs {
      const c10::SymIntArrayRef left = a.grad_output.sym_sizes(), right = a.input.sym_sizes();
      for (auto i = left.rbegin(), j = right.rbegin(); i != left.rend() && j != right.rend(); ++i, ++j) {
        ANYPU_EXPECT(*i == *j || *i == 1 || *j == 1, "grad_output ", left, " and input ", right,
                     " do not broadcast");
      }
      return {Output::tensor(at::infer_size_symint(left, right), at::result_type(a.grad_output, a.input))};
    },
    .reference = [](const auto& a) -> Tensors {
      const auto [grad, x] = at::expand_outplace(a.grad_output, a.input);
      return {at::gelu_backward(as_float(*grad).contiguous(), as_float(*x).contiguous(), a.approximate)};
    },
});

const Define<NpuMish> kMish({
    .contract = "input: float[*all], split(all) -> like(input)",
    .reference = [](const auto& a) -> Tensors { return {at::mish(as_float(a.input))}; },
    .gradient = "npu_mish_backward(grad=grad[0]) -> input",
});

const Define<NpuMishBackward> kMishBackward({
    .contract = "input: float[*all], grad: like(input), split(all) -> like(input)",
    .reference = [](const auto& a) -> Tensors {
      return {at::mish_backward(as_float(a.grad), as_float(a.input))};
    },
});

const Define<NpuSilu> kPlainSilu({
    .contract = "input: float[*all], split(all) -> like(input)",
    .reference = [](const auto& a) -> Tensors { return {at::silu(as_float(a.input))}; },
    .gradient = "npu_silu_backward(grad_output=grad[0], x0=input, x1=result[0]) -> input",
});

const Define<NpuSiluInPlace> kPlainSiluInPlace({
    .contract = "input: float[*all]",
    .compute = [](const auto& a, Results) { a.input.copy_(at::silu(as_float(a.input))); },
});

// x1 is the forward call's result, which x0 determines.
const Define<NpuSiluBackward> kPlainSiluBackward({
    .contract = "x0: float[*all], x1: like(x0), grad_output: like(x0), split(all) -> like(x0)",
    .reference = [](const auto& a) -> Tensors {
      return {at::silu_backward(as_float(a.grad_output), as_float(a.x0))};
    },
});

const Define<DropoutWithByteMask> kDropoutWithByteMask({
    .contract = "input: float[*all]",
    .draws = [](const auto& a) { return a.train; },
    .compose = [](const auto& a) -> Tensors {
      const Tensor y = at::dropout(a.input, a.p, a.train);
      return {y.is_same(a.input) ? y.clone() : y};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
