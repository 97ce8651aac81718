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

}  // namespace

void register_host_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  kernel_library()
      .impl("_fused_sdp_choice", TORCH_FN(choose_attention))
      .impl("_scaled_dot_product_fused_attention_overrideable", TORCH_FN(fused_attention))
      .impl("_scaled_dot_product_fused_attention_overrideable_backward", TORCH_FN(fused_attention_backward));
}

}  // namespace anypu::npu
