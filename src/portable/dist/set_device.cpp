// The one device call that needs the job, since its default is the local rank's device.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "anypu/device.h"
#include "anypu/dist.h"
#include "portable/device/detection.h"
#include "portable/device/device_module.h"

namespace anypu {

c10::Device set_device(std::optional<int> index) {
  TORCH_CHECK_VALUE(index.value_or(0) >= 0, "set_device: the index must not be negative, but is ", *index);
  const c10::DeviceType type = device_type();
  if (type == c10::kCPU) return c10::kCPU;
  if (!index) {
    const int count = device_count(c10::Device(type));
    index = count == 1 ? 0 : dist::local_rank();
    TORCH_CHECK(*index < count, "set_device: local rank ", *index, " has no device, as this host has only ",
                count, " of type ", c10::DeviceTypeName(type, /*lower_case=*/true), ". Start fewer ranks.");
  }
  portable::check_index(type, *index);
  portable::device_module().start(type);
  const c10::Device chosen(type, static_cast<c10::DeviceIndex>(*index));
  c10::impl::getDeviceGuardImpl(type)->setDevice(chosen);
  return chosen;
}

}  // namespace anypu
