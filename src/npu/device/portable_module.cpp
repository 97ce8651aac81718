// Answers the portable API's questions in a process without Python, where there is no torch.npu to ask.

#include <string_view>
#include <typeinfo>

#include "npu/device/hf32.h"
#include "npu/device/registration.h"
#include "npu/handles.h"
#include "portable/device/device_module.h"

namespace anypu::npu {
namespace {

class NativeDeviceModule final : public portable::DeviceModule {
 public:
  DeviceProperties properties(c10::Device device) const override {
    if (device.type() != kNpu) return DeviceModule::properties(device);
    return {std::string(chip().name), runtime::Runtime::settings().capacity(), chip().vector_cores};
  }
  std::optional<bool> flag(c10::DeviceType type, const char* owner, const char* name) const override {
    if (type != kNpu || std::string_view(name) != "allow_hf32") return std::nullopt;
    return allows_hf32(owner);
  }
  void set_flag(c10::DeviceType /*type*/, const char* owner, const char* /*name*/,
                bool value) const override {
    allow_hf32(owner, value);
  }
};

}  // namespace

void register_portable_module() {
  const portable::DeviceModule& installed = portable::device_module();
  if (typeid(installed) == typeid(portable::DeviceModule))
    portable::set_device_module(new NativeDeviceModule());
}

}  // namespace anypu::npu
