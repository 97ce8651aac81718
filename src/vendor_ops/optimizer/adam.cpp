// One step in place on `out`, which holds the weights and the two moments.

#include <algorithm>
#include <cmath>

#include "npu/device/formats.h"
#include "npu/handles.h"
#include "vendor_ops/optimizer/schemas.h"

namespace anypu::vendor_ops {
namespace {

template <typename Arguments>
Tensors refuse_without_state(const Arguments& /*a*/) {
  refuse(ErrorCode::kNotSupported, "it updates its state in place, so it needs out=(var, m, v)");
}

// A card's wrapper steps a copy of state that is only a part of its storage, as a sharded optimizer's is.
template <typename Arguments>
int64_t bytes_of_copied_state(const Arguments& a) {
  const bool has_newer_kernel =
      npu::chip().series == "950" && !std::is_same_v<Arguments, NpuBertApplyAdamOut>;
  if (!npu::chip().is_card() || has_newer_kernel) return 0;
  int64_t bytes = 0;
  for (const Tensor& state : a.out)
    bytes += npu::fills_storage(state) ? 0 : static_cast<int64_t>(state.nbytes());
  return bytes;
}

// Updates m and v, and returns them before rounding.
std::pair<Tensor, Tensor> update_moments(const Tensors& state, const Tensor& grad, double beta1,
                                         double beta2) {
  const Tensor m = as_float(state[1]).lerp(grad, 1 - beta1);
  const Tensor v = (as_float(state[2]) * beta2).addcmul_(grad, grad, 1 - beta2);
  state[1].copy_(m);
  state[2].copy_(v);
  return {m, v};
}

// The powers are those of the previous step.
void step_adam_w(const NpuApplyAdamWOut& a, Results /*out*/) {
  const Tensor grad = as_float(a.grad);
  auto [m, v] = update_moments(a.out, a.maximize == true ? -grad : grad, a.beta1, a.beta2);
  if (a.amsgrad == true) v = v.maximum(a.max_grad_norm);
  const double m_correction = 1 - a.beta1_power * a.beta1;
  const double v_correction = 1 - a.beta2_power * a.beta2;
  const Tensor decayed = as_float(a.out[0]) * (1 - a.lr * a.weight_decay);
  a.out[0].copy_(decayed.addcdiv_(m, v.div_(v_correction).sqrt_().add_(a.epsilon), -a.lr / m_correction));
}

// The powers are those of this step.
void step_adam(const NpuApplyAdamOut& a, Results /*out*/) {
  const Tensor grad = as_float(a.grad);
  auto [m, v] = update_moments(a.out, grad, a.beta1, a.beta2);
  if (a.use_nesterov == true) m.lerp_(grad, 1 - a.beta1);
  const double rate = a.lr * std::sqrt(1 - a.beta2_power) / (1 - a.beta1_power);
  a.out[0].copy_(as_float(a.out[0]).addcdiv(m, v.sqrt_().add_(a.epsilon), -rate));
}

const Define<NpuApplyAdamW> kAdamW({.compose = refuse_without_state});
const Define<NpuApplyAdamWOut> kAdamWOut({
    .contract = R"(grad: float[*all], out: float[*all], split(all)
                   when amsgrad = True, max_grad_norm = given, max_grad_norm: any[*all]
                   when amsgrad = False|None)",
    .workspace = bytes_of_copied_state,
    .compute = step_adam_w,
});

const Define<NpuApplyAdam> kAdam({.compose = refuse_without_state});
const Define<NpuApplyAdamOut> kAdamOut({
    .contract = "grad: float[*all], out: float[*all], split(all)",
    .workspace = bytes_of_copied_state,
    .compute = step_adam,
});

// Without bias correction. As in the kernel, `max_grad_norm` only switches on the clipping to a norm of 1.
void step_bert_adam(const NpuBertApplyAdamOut& a, Results /*out*/) {
  const bool is_bert = a.adam_mode == 0;
  const bool clips =
      is_bert && a.max_grad_norm > 0 && a.global_grad_norm > 1 && std::isfinite(a.global_grad_norm);
  auto [m, v] = update_moments(a.out, as_float(a.grad) / (clips ? a.global_grad_norm : 1), a.beta1, a.beta2);
  const Tensor decayed = as_float(a.out[0]) * (1 - a.lr * std::max(a.weight_decay, 0.0));
  a.out[0].copy_(
      decayed.addcdiv_(m, v.sqrt_().add_(a.epsilon), is_bert ? -a.lr : -a.step_size.value_or(a.lr)));
}

const Define<NpuBertApplyAdam> kBertAdam({.compose = refuse_without_state});
const Define<NpuBertApplyAdamOut> kBertAdamOut({
    .contract = "grad: float16|float32[*all], out: like(grad), split(all)",
    .workspace = bytes_of_copied_state,
    .compute = step_bert_adam,
});

}  // namespace
}  // namespace anypu::vendor_ops
