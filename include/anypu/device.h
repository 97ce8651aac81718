#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <c10/core/Device.h>

// All functions here are thread-safe. The current device belongs to the calling thread.
namespace anypu {

// Empty means the current device. A device without an index means the current one of its type.
using OptionalDevice = std::optional<c10::Device>;

// What a device cannot tell is empty.
struct DeviceProperties {
  std::optional<std::string> name;
  std::optional<int64_t> total_memory;   // Bytes.
  std::optional<int64_t> compute_units;  // Multiprocessors, or the cores that this process may use.
};

// These six start no device, so a later fork is safe.

// The type that ANYPU_DEVICE names, else PyTorch's accelerator if it has a device, else the CPU.
c10::DeviceType device_type(OptionalDevice which = {});
// The device with its index filled in; the CPU has none. Throws if there is no such device.
c10::Device device(OptionalDevice which = {});
// 0 on the CPU.
int device_index(OptionalDevice which = {});
// How many devices of that type there are. The CPU counts as one.
int device_count(OptionalDevice which = {});
// Takes what parse_device takes, and also "npu" where no such back end is loaded.
bool is_available(std::string_view type);
// Reads "type" or "type:index", ignoring case and outer spaces. The device need not exist.
c10::Device parse_device(std::string_view text);

// The rest may start the device.

// The product's name, such as "Ascend910B3".
std::optional<std::string> device_name(OptionalDevice which = {});
DeviceProperties device_properties(OptionalDevice which = {});

// Makes a device current and returns it. The default is the local rank's, or the only one if the
// launcher shows each rank just one. On the CPU every index means the CPU.
c10::Device set_device(std::optional<int> index = {});

// Blocks until every stream of the device has finished.
void synchronize(OptionalDevice which = {});

}  // namespace anypu
