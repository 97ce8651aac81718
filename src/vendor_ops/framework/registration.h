#pragma once

// Called once, when the device is switched on.
namespace anypu::vendor_ops {

void register_operators();

}  // namespace anypu::vendor_ops
