#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

namespace anypu::vendor_ops {

// The places of the largest scores in each row, from the largest down. A tie goes to the lower index.
at::Tensor best_of(const at::Tensor& scores, int64_t count);

// True for the `kept` best of the groups in each row of [tokens, groups, experts]. A group counts its
// `summed` best scores.
at::Tensor best_groups(const at::Tensor& scores, int64_t kept, int64_t summed);

// Picks each token's experts from its logits, first among groups of experts and then within the best groups.
struct ExpertChoice {
  template <typename Arguments>
  ExpertChoice(const Arguments& a, const at::Tensor& bias)
      : x(a.x),
        bias(bias),
        k(a.k),
        kept_groups(a.k_group),
        groups(a.group_count),
        sums_two(a.group_select_mode == 1),
        is_sigmoid(a.norm_type == 1),
        normalizes(is_sigmoid || a.renorm == 1),
        factor(a.routed_scaling_factor),
        epsilon(a.eps) {}

  void check() const;
  // The weights, the experts, and all experts' probabilities. The experts may be given.
  std::vector<at::Tensor> results(at::Tensor experts = {}) const;

  at::Tensor x, bias;
  int64_t k, kept_groups, groups;
  bool sums_two, is_sigmoid, normalizes;
  double factor, epsilon;
};

}  // namespace anypu::vendor_ops
