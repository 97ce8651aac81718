#pragma once

#include <optional>
#include <tuple>

#include <ATen/core/Tensor.h>

// scaled_dot_product_attention with dropout, which a card fuses and the CPU does not. The work is that of the
// operator anypu::dropout_attention, which src/vendor_ops defines.
namespace anypu::npu {

// Whether the chip would fuse this call.
bool fuses_dropout(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                   const std::optional<at::Tensor>& mask, double dropout, bool causal, bool grouped_heads);

struct DropoutAttention {
  // The bias is undefined or broadcasts to the scores.
  at::Tensor query, key, value, bias;
  double dropout;
  bool causal;
  std::optional<double> scale;
};

struct DroppedAttention {
  at::Tensor output, logsumexp, seed, offset;
};

// Results are laid out as the Meta kernels of the "overrideable" operators say, since a compiler trusts them.
DroppedAttention attend_with_dropout(const DropoutAttention& call);
std::tuple<at::Tensor, at::Tensor, at::Tensor> attend_with_dropout_backward(const DropoutAttention& call,
                                                                            const DroppedAttention& forward,
                                                                            const at::Tensor& grad);

// The same from differentiable operators, for a second derivative. It holds all scores.
std::tuple<at::Tensor, at::Tensor, at::Tensor> differentiable_dropout_backward(
    const DropoutAttention& call, const DroppedAttention& forward, const at::Tensor& grad);

}  // namespace anypu::npu
