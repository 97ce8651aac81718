// scaled_dot_product_attention reaches an out-of-tree device only through the "overrideable" operators.

#include "npu/executors/host/attention.h"

#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "npu/executors/host/dropout_attention.h"
#include "npu/handles.h"
#include "npu/kernels/library.h"

namespace anypu::npu {
namespace {

using at::Tensor;

// Without dropout, fused exactly when the CPU would be, so that both round alike.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double dropout, bool causal,
                         std::optional<double> scale, bool grouped_heads) {
  // Only the CPU's operators can be batched.
  const bool transformed =
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  if (!transformed && fuses_dropout(query, key, value, mask, dropout, causal, grouped_heads)) {
    return static_cast<int64_t>(at::SDPBackend::overrideable);
  }
  const int64_t choice =
      at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale, grouped_heads);
  const bool fused = choice == static_cast<int64_t>(at::SDPBackend::flash_attention);
  // A compiler trusts the Meta kernel's strides, and only the CPU operator's are those of its kernel.
  const bool traced =
      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE).has_value();
  return fused && !traced && !transformed ? static_cast<int64_t>(at::SDPBackend::overrideable) : choice;
}

auto fused_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                     const std::optional<Tensor>& mask, double dropout, bool causal,
                     bool /*return_debug_mask*/, std::optional<double> scale) {
  if (dropout > 0) {
    auto [output, logsumexp, seed, offset] =
        attend_with_dropout({query, key, value, mask.value_or(Tensor()), dropout, causal, scale});
    return std::tuple(std::move(output), std::move(logsumexp), Tensor(), Tensor(), query.sym_size(2),
                      key.sym_size(2), std::move(seed), std::move(offset), Tensor());
  }
  auto [output, logsumexp] =
      at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, causal, mask, scale);
  // Without dropout, the random state that backward would need is never read.
  const auto unused = [] { return at::empty({}, at::kLong); };
  return std::tuple(std::move(output), std::move(logsumexp), Tensor(), Tensor(), query.sym_size(2),
                    key.sym_size(2), unused(), unused(), Tensor());
}

auto fused_attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                              const Tensor& mask, std::array<bool, 4> wanted, const Tensor& output,
                              const Tensor& logsumexp, const Tensor& /*query_starts*/,
                              const Tensor& /*key_starts*/, int64_t /*max_query*/, int64_t /*max_key*/,
                              double dropout, bool causal, const Tensor& seed, const Tensor& offset,
                              std::optional<double> scale) {
  TORCH_CHECK_NOT_IMPLEMENTED(!wanted[3], "Fused attention on npu has no gradient for its mask");
  if (dropout > 0) {
    return std::tuple_cat(attend_with_dropout_backward({query, key, value, mask, dropout, causal, scale},
                                                       {output, logsumexp, seed, offset}, grad),
                          std::tuple(Tensor()));
  }
  const auto given_mask = mask.defined() ? std::optional(mask) : std::nullopt;
  return std::tuple_cat(at::_scaled_dot_product_flash_attention_for_cpu_backward(
                            grad, query, key, value, output, logsumexp, dropout, causal, given_mask, scale),
                        std::tuple(Tensor()));
}

// The unfused form of attention with dropout has a second derivative, so the fused one must not lose it.
void record_attention_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto given = torch::jit::last(*stack, op.schema().arguments().size());
  const auto value = [&](std::string_view name) -> const c10::IValue& {
    return given[op.schema().argumentIndexWithName(name).value()];
  };
  if (!at::GradMode::is_enabled() || value("dropout_p").toDouble() == 0) {
    // PyTorch's own kernel for autograd.
    return op.callBoxedForDispatchKey(c10::DispatchKey::AutogradOther, *stack);
  }
  const auto tensor = [&](std::string_view name) {
    return value(name).toOptional<Tensor>().value_or(Tensor());
  };
  auto [dquery, dkey, dvalue] = differentiable_dropout_backward(
      {tensor("query"), tensor("key"), tensor("value"), tensor("attn_bias"), value("dropout_p").toDouble(),
       value("is_causal").toBool(), value("scale").toOptional<double>()},
      {tensor("out"), tensor("logsumexp"), tensor("philox_seed"), tensor("philox_offset")},
      tensor("grad_out"));
  torch::jit::drop(*stack, given.size());
  torch::jit::push(*stack, std::move(dquery), std::move(dkey), std::move(dvalue), Tensor());
}

}  // namespace

void register_host_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  kernel_library()
      .impl("_fused_sdp_choice", TORCH_FN(choose_attention))
      .impl("_scaled_dot_product_fused_attention_overrideable", TORCH_FN(fused_attention))
      .impl("_scaled_dot_product_fused_attention_overrideable_backward", TORCH_FN(fused_attention_backward));
  if (!chip().fuses_attention_dropout) return;
  kernel_library("aten", c10::DispatchKey::AutogradPrivateUse1)
      .impl("_scaled_dot_product_fused_attention_overrideable_backward",
            torch::CppFunction::makeFromBoxedFunction<&record_attention_backward>());
}

}  // namespace anypu::npu
