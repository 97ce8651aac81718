#pragma once

// Each is called once, when the device is switched on.
namespace anypu::distributed {

void register_npu_backends();
void register_ddp_timer();
void register_symmetric_allocator();

}  // namespace anypu::distributed
