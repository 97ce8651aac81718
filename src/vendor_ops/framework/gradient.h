#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "vendor_ops/framework/overload.h"

namespace anypu::vendor_ops {

// An operator's `gradient`, parsed.
struct Gradient {
  struct Source {
    enum class Kind { kArgument, kResult, kGrad };
    Kind kind;
    int index;
  };

  // Empty if the definition has a `backward` of its own.
  std::string through;
  std::vector<std::pair<std::string_view, Source>> passed;
  // The arguments that get a gradient, and the results that have one.
  std::vector<int> towards, from;
  // Those that the backward pass needs.
  std::vector<int> kept_arguments, kept_results;
};

Gradient parse_gradient(const Overload& overload);

// The autograd kernel of every operator that has a gradient.
void run_with_gradient(const Overload& overload, const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace anypu::vendor_ops
