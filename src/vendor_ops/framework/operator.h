#pragma once

#include "vendor_ops/framework/call.h"

namespace anypu::vendor_ops {

struct Gradient {
  // The arguments that get a gradient, in the order in which `backward` returns them.
  std::vector<const char*> towards;
  // The results that have one, in the order in which `backward` receives them. Unused ones arrive undefined,
  // but never all.
  std::vector<size_t> from{0};
  // The tensors that `backward` finds in its call. The others are None there.
  std::vector<const char*> keeps;
  std::vector<size_t> keeps_results;
  Values (*backward)(const Call& call, const std::vector<Tensor>& grads) = nullptr;
};

// One of the vendor's operators. Like theirs, it is a single launch whose scratch memory is not the device's.
struct Operator {
  const char* schema;
  // Checks all that shapes and dtypes show, and allocates the results. It is also the Meta kernel, so it uses
  // symbolic sizes. Without `compute` it is the whole operator, composed of differentiable ones.
  Values (*prepare)(const Call& call);
  // Fills the results. It runs on the stream, on the executor's aliases of the tensors, so it may read values
  // without making the caller wait. What it throws is raised by the next synchronization.
  void (*compute)(const Call& call) = nullptr;
  Gradient gradient;
  bool random = false;
};

// A static Define adds its operator to the `npu` namespace when the device is switched on.
struct Define {
  explicit Define(Operator op);
};

}  // namespace anypu::vendor_ops
