#include <ATen/ops/dropout.h>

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
