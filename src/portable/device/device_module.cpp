#include "portable/device/device_module.h"

#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "portable/device/vendors.h"

namespace anypu::portable {
namespace {

const DeviceModule* installed_module = nullptr;

}  // namespace

int DeviceModule::count(c10::DeviceType type) const {
  if (!c10::impl::hasDeviceGuardImpl(type)) return 0;
  if (const auto quiet_count = vendor_of(type).quiet_count) {
    if (const auto found = quiet_count()) return *found;
  }
  return c10::impl::getDeviceGuardImpl(type)->deviceCount();
}

void DeviceModule::start(c10::DeviceType type) const { at::globalContext().lazyInitDevice(type); }

DeviceProperties DeviceModule::properties(c10::Device device) const {
  const auto describe = vendor_of(device.type()).properties;
  return describe ? describe(device) : DeviceProperties{};
}

void DeviceModule::set_flag(c10::DeviceType type, const char* owner, const char* name, bool /*value*/) const {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "the ", type, " back end cannot set ", owner, ".", name);
}

const DeviceModule& device_module() {
  static const auto* const plain = new DeviceModule;
  return installed_module ? *installed_module : *plain;
}

void set_device_module(const DeviceModule* module) { installed_module = module; }

}  // namespace anypu::portable
