#include <ATen/ops/dropout.h>

#include "anypu/hifloat8.h"
#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

constexpr double kFastGeluSlope = 1.702;
constexpr int64_t kHiFloat8Code = 290;

void compute_fast_gelu(const Call& call) {
  const Tensor x = as_float(call.tensor("self"));
  call.result(0).copy_(x * (x * kFastGeluSlope).sigmoid());
}

Values fast_gelu_gradient(const Call& call, const std::vector<Tensor>& grads) {
  return call.call("npu::npu_fast_gelu_backward", {{"grad", grads[0]}});
}

Operator fast_gelu_as(const char* schema) {
  return {.schema = schema,
          .prepare = [](const Call& call) -> Values { return {allocate(call.floating("self"))}; },
          .compute = compute_fast_gelu,
          .gradient = {.towards = {"self"}, .keeps = {"self"}, .backward = fast_gelu_gradient}};
}

const Define kFastGelu(fast_gelu_as("fast_gelu(Tensor self) -> Tensor"));
const Define kNpuFastGelu(fast_gelu_as("npu_fast_gelu(Tensor self) -> Tensor"));

Values prepare_fast_gelu_backward(const Call& call) {
  call.expect_shape("grad", call.floating("self").sym_sizes());
  return {allocate(call.tensor("self"))};
}

void compute_fast_gelu_backward(const Call& call) {
  const Tensor x = as_float(call.tensor("self")) * kFastGeluSlope;
  const Tensor opening = x.sigmoid();
  call.result(0).copy_(opening * (1 + x * (1 - opening)) * call.tensor("grad"));
}

const Define kFastGeluBackward({
    .schema = "npu_fast_gelu_backward(Tensor grad, Tensor self) -> Tensor",
    .prepare = prepare_fast_gelu_backward,
    .compute = compute_fast_gelu_backward,
});

const Define kDtypeCast({
    .schema = "npu_dtype_cast(Tensor self, ScalarType dtype) -> Tensor",
    .prepare = [](const Call& call) -> Values {
      if (call.integer("dtype") == kHiFloat8Code) return {hifloat8::encode(call.floating("self"))};
      return {call.tensor("self").to(call.dtype("dtype"), /*non_blocking=*/false, /*copy=*/true)};
    },
});

const Define kDropoutWithByteMask({
    .schema = "dropout_with_byte_mask(Tensor self, float p, bool train) -> Tensor",
    .prepare = [](const Call& call) -> Values {
      const Tensor x = call.floating("self");
      const Tensor y = at::dropout(x, call.real("p"), call.flag("train"));
      return {y.is_same(x) ? x.clone() : y};
    },
    .random = true,
});

}  // namespace
}  // namespace anypu::vendor_ops
