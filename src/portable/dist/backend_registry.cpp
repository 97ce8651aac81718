#include "portable/dist/backend_registry.h"

#include <map>
#include <mutex>
#include <utility>

namespace anypu::portable {
namespace {

struct BackendRegistry {
  std::mutex mutex;
  std::map<std::pair<std::string, c10::DeviceType>, BackendFactory> factories;
};

// Leaked: a factory's code may be unloaded before static destructors run.
BackendRegistry& backend_registry() {
  static auto* registry = new BackendRegistry;
  return *registry;
}

}  // namespace

void register_backend(std::string name, c10::DeviceType device_type, BackendFactory factory) {
  BackendRegistry& registry = backend_registry();
  const std::lock_guard lock(registry.mutex);
  registry.factories.insert_or_assign({std::move(name), device_type}, std::move(factory));
}

std::optional<BackendFactory> find_backend(std::string_view name, c10::DeviceType device_type) {
  BackendRegistry& registry = backend_registry();
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.factories.find({std::string(name), device_type});
  if (found == registry.factories.end()) return std::nullopt;
  return found->second;
}

}  // namespace anypu::portable
