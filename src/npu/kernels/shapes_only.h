#pragma once

#include <utility>

namespace anypu::npu {

// While one lives, this thread is running a shape function. Tensors then get no memory, and operators do
// nothing.
class ShapesOnly {
 public:
  ShapesOnly() : outer_(std::exchange(active, true)) {}
  ~ShapesOnly() { active = outer_; }
  ShapesOnly(const ShapesOnly&) = delete;

  static inline constinit thread_local bool active = false;

 private:
  bool outer_;
};

inline bool computing_shapes() { return ShapesOnly::active; }

}  // namespace anypu::npu
