#include <cmath>

#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

Values refuse_functional_adam(const Call& call) {
  TORCH_CHECK(false, call.schema->name(), " updates its state in place, so it needs out=(var, m, v)",
              ops_error(ErrorCode::kNotSupported));
}

Values prepare_adam(const Call& call) {
  const Tensor grad = call.floating("grad");
  Values state;
  for (const char* name : {"var", "m", "v"}) {
    state.emplace_back(call.floating(name));
    call.expect_shape(name, grad.sym_sizes());
  }
  if (call.takes("amsgrad") && call.flag("amsgrad")) call.expect_shape("max_grad_norm", grad.sym_sizes());
  return state;
}

// Updates m and v, and returns them before rounding.
std::pair<Tensor, Tensor> update_moments(const Call& call, const Tensor& grad) {
  const Tensor m = as_float(call.result(1)).lerp(grad, 1 - call.real("beta1"));
  const Tensor v =
      (as_float(call.result(2)) * call.real("beta2")).addcmul_(grad, grad, 1 - call.real("beta2"));
  call.result(1).copy_(m);
  call.result(2).copy_(v);
  return {m, v};
}

// The powers are those of the previous step.
void compute_adam_w(const Call& call) {
  const Tensor grad = as_float(call.tensor("grad"));
  auto [m, v] = update_moments(call, call.flag("maximize") ? -grad : grad);
  if (call.flag("amsgrad")) v = v.maximum(call.tensor("max_grad_norm"));
  const double m_correction = 1 - call.real("beta1_power") * call.real("beta1");
  const double v_correction = 1 - call.real("beta2_power") * call.real("beta2");
  const double rate = call.real("lr");
  const Tensor decayed = as_float(call.result(0)) * (1 - rate * call.real("weight_decay"));
  call.result(0).copy_(
      decayed.addcdiv_(m, v.div_(v_correction).sqrt_().add_(call.real("epsilon")), -rate / m_correction));
}

// The powers are those of this step.
void compute_adam(const Call& call) {
  const Tensor grad = as_float(call.tensor("grad"));
  auto [m, v] = update_moments(call, grad);
  if (call.flag("use_nesterov")) m.lerp_(grad, 1 - call.real("beta1"));
  const double rate =
      call.real("lr") * std::sqrt(1 - call.real("beta2_power")) / (1 - call.real("beta1_power"));
  call.result(0).copy_(as_float(call.result(0)).addcdiv(m, v.sqrt_().add_(call.real("epsilon")), -rate));
}

#define ANYPU_ADAM_W_ARGUMENTS                                                                            \
  "(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar weight_decay, Scalar beta1, Scalar beta2, " \
  "Scalar epsilon, Tensor grad, Tensor? max_grad_norm, bool? amsgrad, bool? maximize"
#define ANYPU_ADAM_ARGUMENTS                                                                                \
  "(Scalar beta1_power, Scalar beta2_power, Scalar lr, Scalar beta1, Scalar beta2, Scalar epsilon, Tensor " \
  "grad, "                                                                                                  \
  "bool? use_locking, bool? use_nesterov"
#define ANYPU_ADAM_STATE \
  ", *, Tensor(a!) var, Tensor(b!) m, Tensor(c!) v) -> (Tensor(a!), Tensor(b!), Tensor(c!))"

const Define kAdamW({.schema = "npu_apply_adam_w" ANYPU_ADAM_W_ARGUMENTS ") -> (Tensor, Tensor, Tensor)",
                     .prepare = refuse_functional_adam});
const Define kAdamWOut({.schema = "npu_apply_adam_w.out" ANYPU_ADAM_W_ARGUMENTS ANYPU_ADAM_STATE,
                        .prepare = prepare_adam,
                        .compute = compute_adam_w});
const Define kAdam({.schema = "npu_apply_adam" ANYPU_ADAM_ARGUMENTS ") -> (Tensor, Tensor, Tensor)",
                    .prepare = refuse_functional_adam});
const Define kAdamOut({.schema = "npu_apply_adam.out" ANYPU_ADAM_ARGUMENTS ANYPU_ADAM_STATE,
                       .prepare = prepare_adam,
                       .compute = compute_adam});

}  // namespace
}  // namespace anypu::vendor_ops
