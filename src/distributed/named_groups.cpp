#include "distributed/named_groups.h"

#include <map>
#include <mutex>

#include "distributed/npu_backend.h"

namespace anypu::distributed {
namespace {

struct NamedGroups {
  std::mutex mutex;
  std::map<std::string, c10::weak_intrusive_ptr<HcclBackend>> by_name;
};

NamedGroups& named_groups() {
  static auto& all = *new NamedGroups();
  return all;
}

c10::intrusive_ptr<HcclBackend> find_group(const std::string& name) {
  const std::lock_guard lock(named_groups().mutex);
  const auto found = named_groups().by_name.find(name);
  return found == named_groups().by_name.end() ? nullptr : found->second.lock();
}

}  // namespace

void name_group(const std::string& name, HcclBackend& backend) {
  const auto owner = c10::intrusive_ptr<HcclBackend>::reclaim_copy(&backend);
  const std::lock_guard lock(named_groups().mutex);
  named_groups().by_name.insert_or_assign(name, c10::weak_intrusive_ptr<HcclBackend>(owner));
}

void forget_group(const HcclBackend& backend) {
  const std::lock_guard lock(named_groups().mutex);
  std::erase_if(named_groups().by_name,
                [&](const auto& entry) { return entry.second._unsafe_get_target() == &backend; });
}

bool has_group(const std::string& name) { return find_group(name) != nullptr; }

int size_of_group(const std::string& name) {
  const auto backend = find_group(name);
  return backend ? backend->getSize() : 0;
}

std::shared_ptr<const Windows> windows_of(const std::string& group) {
  const auto backend = find_group(group);
  return backend ? backend->windows() : nullptr;
}

npu::RandomDraw launch_in_group(const std::string& name, const runtime::Stream& stream, npu::Launch& launch,
                                c10::function_ref<void(CommunicatorPtr, collectives::Timeout)> join) {
  const auto backend = find_group(name);
  TORCH_CHECK(backend, launch.name, ": the group of the communicator '", name, "' has been destroyed");
  return backend->launch_in_turn(stream, launch, join);
}

}  // namespace anypu::distributed
