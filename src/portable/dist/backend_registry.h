#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <c10/core/DeviceType.h>
#include <c10/util/intrusive_ptr.h>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

// c10d's table of back-end names exists only in Python. This one serves C++ jobs, and tells
// dist::backend() what there is. All functions are thread-safe and may run in static initializers.
namespace anypu::portable {

using BackendFactory = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, std::chrono::milliseconds timeout)>;

// Replaces an earlier factory of the same name and device type.
void register_backend(std::string name, c10::DeviceType device_type, BackendFactory factory);

std::optional<BackendFactory> find_backend(std::string_view name, c10::DeviceType device_type);

}  // namespace anypu::portable
