#include "anypu/device.h"

#include <limits>
#include <vector>

#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/StringUtil.h>

#include "anypu/memory.h"
#include "portable/device/detection.h"
#include "portable/device/device_module.h"
#include "portable/device/vendors.h"
#include "portable/text.h"

namespace anypu {
namespace portable {
namespace {

std::string type_name(c10::DeviceType type) { return c10::DeviceTypeName(type, true); }

struct Accelerator {
  c10::DeviceType type = c10::kCPU;
  int count = 0;
  const Vendor* vendor = nullptr;
  std::optional<std::string> visibility;
  // A driver reads the variable when it starts, and never again.
  bool has_started = false;
};

// PyTorch has one accelerator type at a time, and autograd works on no other. Counting is slow, so it
// is repeated only when its answer may have changed.
const Accelerator& accelerator() {
  thread_local Accelerator known;
  const c10::DeviceType type = at::getAccelerator(false).value_or(c10::kCPU);
  if (type == c10::kCPU || (type == known.type && known.has_started)) return known;
  const Vendor* vendor = type == known.type ? known.vendor : &vendor_of(type);
  const char* shown = vendor->visibility ? std::getenv(vendor->visibility) : nullptr;
  const bool same_visibility = shown ? known.visibility == shown : !known.visibility;
  // A PrivateUse1 back end is named before it has finished loading.
  const bool may_be_loading = type == c10::kPrivateUse1 && known.count == 0;
  if (type != known.type || !same_visibility || may_be_loading) {
    const auto visibility = shown ? std::optional<std::string>(shown) : std::nullopt;
    known = {type, device_module().count(type), vendor, visibility};
  }
  known.has_started = type != c10::kPrivateUse1 && vendor->is_started != nullptr && vendor->is_started();
  return known;
}

int count_of(c10::DeviceType type) {
  if (type == c10::kCPU) return 1;
  const Accelerator& found = accelerator();
  return found.type == type ? found.count : 0;
}

c10::DeviceType forced_type(std::string_view text) {
  const DeviceText parsed = parse_device_text(text, "ANYPU_DEVICE");
  TORCH_CHECK_VALUE(parsed.index < 0, "ANYPU_DEVICE takes a type without an index, but is ", quote(text),
                    ". Choose the index with set_device.");
  TORCH_CHECK(parsed.type && count_of(*parsed.type) > 0, "ANYPU_DEVICE is ", quote(text),
              ", but there is no ", parsed.name, " device. `anypu doctor` says why.");
  return *parsed.type;
}

}  // namespace

void check_index(c10::DeviceType type, int index) {
  const int count = count_of(type);
  TORCH_CHECK(count > 0, "there is no ", type_name(type), " device. `anypu doctor` says why.");
  TORCH_CHECK_VALUE(index < count, "there is no ", type_name(type), ":", index, "; the last device is ",
                    type_name(type), ":", count - 1);
}

DeviceText parse_device_text(std::string_view text, std::string_view source) {
  const std::string spelling = normalized(text);
  const size_t colon = spelling.find(':');
  DeviceText parsed{spelling.substr(0, colon)};

  const auto loaded = at::getAccelerator(false);
  if (loaded && parsed.name == type_name(*loaded)) {
    parsed.type = loaded;
  } else if (vendor_of(parsed.name).type.empty()) {
    std::vector<std::string> choices;
    for (const Vendor& vendor : vendors()) choices.emplace_back(vendor.type);
    if (loaded && vendor_of(*loaded).type.empty()) choices.push_back(type_name(*loaded));
    TORCH_CHECK_VALUE(false, source, ": ", quote(text), " is not a device. The types are ",
                      c10::Join(", ", choices), ".");
  } else if (parsed.name != "npu") {
    parsed.type = c10::Device(parsed.name).type();
  }

  if (colon != std::string::npos) {
    constexpr int kLargest = std::numeric_limits<c10::DeviceIndex>::max();
    const auto index = to_integer(std::string_view(spelling).substr(colon + 1));
    TORCH_CHECK_VALUE(index && *index >= 0 && *index <= kLargest, source, ": the index in ", quote(text),
                      " must be a number from 0 to ", kLargest);
    parsed.index = static_cast<c10::DeviceIndex>(*index);
  }
  return parsed;
}

c10::Device started_device(OptionalDevice which) {
  const c10::Device chosen = device(which);
  if (!chosen.is_cpu()) device_module().start(chosen.type());
  return chosen;
}

}  // namespace portable

c10::DeviceType device_type(OptionalDevice which) {
  if (which) return which->type();
  if (const char* forced = std::getenv("ANYPU_DEVICE")) {
    const std::string name = portable::normalized(forced);
    if (!name.empty() && name != "auto") return portable::forced_type(forced);
  }
  const portable::Accelerator& found = portable::accelerator();
  return found.count > 0 ? found.type : c10::kCPU;
}

c10::Device device(OptionalDevice which) {
  const c10::DeviceType type = device_type(which);
  if (type == c10::kCPU) return c10::kCPU;
  if (which) portable::check_index(type, which->index());
  if (which && which->has_index()) return *which;
  if (type != c10::kPrivateUse1) {
    // No other device can have become current before the driver has started.
    const portable::Accelerator& found = portable::accelerator();
    if (found.count == 1 || (found.vendor->is_started != nullptr && !found.has_started)) return {type, 0};
  }
  return c10::impl::getDeviceGuardImpl(type)->getDevice();
}

int device_index(OptionalDevice which) { return std::max<int>(device(which).index(), 0); }

int device_count(OptionalDevice which) { return portable::count_of(device_type(which)); }

bool is_available(std::string_view type) {
  const portable::DeviceText parsed = portable::parse_device_text(type, "is_available");
  return parsed.type && portable::count_of(*parsed.type) > std::max<int>(parsed.index, 0);
}

c10::Device parse_device(std::string_view text) {
  const portable::DeviceText parsed = portable::parse_device_text(text);
  TORCH_CHECK(parsed.type, quote(text), " needs a back end named ", parsed.name,
              ", and none is loaded. Start the program with `anypu run`, or install the vendor's package.");
  return {*parsed.type, parsed.index};
}

DeviceProperties device_properties(OptionalDevice which) {
  const c10::Device chosen = portable::started_device(which);
  DeviceProperties properties = portable::device_module().properties(chosen);
  if (!properties.total_memory) properties.total_memory = memory(chosen).total;
  return properties;
}

std::optional<std::string> device_name(OptionalDevice which) {
  return portable::device_module().properties(portable::started_device(which)).name;
}

void synchronize(OptionalDevice which) {
  const c10::Device chosen = portable::started_device(which);
  if (!chosen.is_cpu()) c10::impl::getDeviceGuardImpl(chosen.type())->synchronizeDevice(chosen.index());
}

}  // namespace anypu
