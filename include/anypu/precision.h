#pragma once

#include <optional>

#include "anypu/device.h"

// These are PyTorch's process-wide flags: do not change them while another thread launches operators.
namespace anypu {

// "Fast" allows float32 work in TF32 or HF32. A switch that the device lacks is empty.
struct Precision {
  std::optional<bool> fast_matmul;
  std::optional<bool> fast_conv;
  std::optional<bool> reduced_bf16_accumulation;

  bool operator==(const Precision&) const = default;
};

Precision precision(OptionalDevice which = {});

// Changes the switches that are given and that the device has.
void set_precision(const Precision& wanted, OptionalDevice which = {});

}  // namespace anypu
