#pragma once

#include <chrono>
#include <memory>

namespace anypu::npu {

// Keeps the current stream busy, without using a core, until it is released or the time is up.
class Hold {
 public:
  explicit Hold(std::chrono::duration<double> limit);
  void release();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace anypu::npu
