// scaled_dot_product_attention reaches an out-of-tree device only through the "overrideable" operators.

#include "npu/executors/host/attention.h"

#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "npu/dry/accounting.h"
#include "npu/executors/host/dropout_attention.h"
#include "npu/handles.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/library.h"
#include "npu/rules/card_attention.h"
#include "torch_compat/attention.h"

namespace anypu::npu {
namespace {

using at::Tensor;

// The CPU's kernel needs what PyTorch checks before it chooses that.
bool cpu_kernel_takes(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                      double dropout) {
  if (!torch_compat::kCpuAttentionGroupsHeads && query.sym_size(1) != key.sym_size(1)) return false;
  if (mask.defined() && mask.dim() != 2 && mask.dim() != 4) return false;
  return dropout == 0 && query.sym_size(3) == value.sym_size(3) && query.sym_stride(3) == 1 &&
         key.sym_stride(3) == 1 && value.sym_stride(3) == 1;
}

// Fused when the card would be. Where no card decides, exactly when the CPU would be, so that both round
// alike.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double dropout, bool causal,
                         std::optional<double> scale, bool grouped_heads) {
  const CardAttention card = card_attention({query, key, value, mask, dropout, causal, scale, grouped_heads});
  if (card == CardAttention::kUnfused) return static_cast<int64_t>(at::SDPBackend::math);
  // Only the CPU's operators can be batched.
  const bool transformed =
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  // A compiler trusts the Meta kernel's strides, and only the CPU operator's are those of its kernel.
  const bool traced =
      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE).has_value();
  if (card == CardAttention::kFused && !transformed) {
    const bool names_cpu_kernel =
        traced && cpu_kernel_takes(query, key, value, mask.value_or(Tensor()), dropout);
    return static_cast<int64_t>(names_cpu_kernel ? at::SDPBackend::flash_attention
                                                 : at::SDPBackend::overrideable);
  }
  const int64_t choice =
      at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale, grouped_heads);
  const bool fused = choice == static_cast<int64_t>(at::SDPBackend::flash_attention);
  return fused && !traced && !transformed ? static_cast<int64_t>(at::SDPBackend::overrideable) : choice;
}

// The memory of the mask that a card would expand, if any. It lies behind the seed, which autograd keeps for
// as long as a card keeps its mask.
Tensor seed_beside_mask(const Tensor& query, const Tensor& key, const Tensor& mask) {
  const int64_t bytes = expanded_mask_bytes(query, key, mask);
  if (bytes == 0) return {};
  const Tensor memory = query.new_empty({bytes / int64_t{sizeof(int64_t)} + 1}, at::kLong);
  return tensor_over(memory.storage(), TensorLayout::contiguous({}, at::kLong), 0);
}

auto fused_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                     const std::optional<Tensor>& mask, double dropout, bool causal,
                     bool /*return_debug_mask*/, std::optional<double> scale) {
  const Tensor seed = seed_beside_mask(query, key, mask.value_or(Tensor()));
  if (!cpu_kernel_takes(query, key, value, mask.value_or(Tensor()), dropout)) {
    auto [output, logsumexp, same_seed, offset] =
        attend_with_dropout({query, key, value, mask.value_or(Tensor()), dropout, causal, scale}, seed);
    account_for_attention(logsumexp, key, causal, dropout > 0);
    return std::tuple(std::move(output), std::move(logsumexp), Tensor(), Tensor(), query.sym_size(2),
                      key.sym_size(2), std::move(same_seed), std::move(offset), Tensor());
  }
  auto [output, logsumexp] =
      at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, causal, mask, scale);
  account_for_attention(logsumexp, key, causal, /*drops=*/false);
  // Without dropout, the random state that backward would need is never read.
  const auto unused = [] { return at::empty({}, at::kLong); };
  return std::tuple(std::move(output), std::move(logsumexp), Tensor(), Tensor(), query.sym_size(2),
                    key.sym_size(2), seed.defined() ? seed : unused(), unused(), Tensor());
}

auto fused_attention_backward(const Tensor& grad, const Tensor& query, const Tensor& key, const Tensor& value,
                              const Tensor& mask, std::array<bool, 4> wanted, const Tensor& output,
                              const Tensor& logsumexp, const Tensor& /*query_starts*/,
                              const Tensor& /*key_starts*/, int64_t /*max_query*/, int64_t /*max_key*/,
                              double dropout, bool causal, const Tensor& seed, const Tensor& offset,
                              std::optional<double> scale) {
  TORCH_CHECK_NOT_IMPLEMENTED(!wanted[3], "Fused attention on npu has no gradient for its mask");
  if (!cpu_kernel_takes(query, key, value, mask, dropout)) {
    return std::tuple_cat(attend_with_dropout_backward({query, key, value, mask, dropout, causal, scale},
                                                       {output, logsumexp, seed, offset}, grad),
                          std::tuple(Tensor()));
  }
  const auto given_mask = mask.defined() ? std::optional(mask) : std::nullopt;
  return std::tuple_cat(at::_scaled_dot_product_flash_attention_for_cpu_backward(
                            grad, query, key, value, output, logsumexp, dropout, causal, given_mask, scale),
                        std::tuple(Tensor()));
}

// What the CPU's kernel does not take, PyTorch leaves unfused, with a second derivative. So that must stay.
void record_attention_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto given = torch::jit::last(*stack, op.schema().arguments().size());
  const auto value = [&](std::string_view name) -> const c10::IValue& {
    return given[op.schema().argumentIndexWithName(name).value()];
  };
  const auto tensor = [&](std::string_view name) {
    return value(name).toOptional<Tensor>().value_or(Tensor());
  };
  if (!at::GradMode::is_enabled() || cpu_kernel_takes(tensor("query"), tensor("key"), tensor("value"),
                                                      tensor("attn_bias"), value("dropout_p").toDouble())) {
    // PyTorch's own kernel for autograd.
    return op.callBoxedForDispatchKey(c10::DispatchKey::AutogradOther, *stack);
  }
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
