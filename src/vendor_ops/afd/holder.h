#pragma once

#include <string>

#include <ATen/core/Tensor.h>

#include "vendor_ops/afd/context.h"

namespace anypu::vendor_ops::afd {

// Makes a context on the current device, and keeps it and the scheduler's lists alive. Not the window.
class ScheduleContextHolder {
 public:
  // Of `sizes` it reads the fields before the run flag.
  ScheduleContextHolder(const Context& sizes, Area ffn_window, Area attention_window);

  // Clears the window's flags, in no order with any stream. Does nothing the second time.
  void init();
  at::Tensor context_tensor() const;
  // A blocking copy on the current stream.
  void stop_schedule();
  std::string describe() const;

 private:
  Context context_;
  Area window_;
  at::Tensor tensor_, lists_;
};

}  // namespace anypu::vendor_ops::afd
