#pragma once

// The device's side of PyTorch's interfaces. Each is called once, when the device is switched on.
namespace anypu::npu {

void register_allocator();
void register_guard();
void register_hooks();
void register_pinned_allocator();
void register_format_metadata();
void register_portable_module();

}  // namespace anypu::npu
