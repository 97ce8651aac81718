#include "npu/device/sleep.h"

#include <map>
#include <mutex>

#include "npu/errors.h"
#include "npu/findings/source_line.h"
#include "npu/handles.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"
#include "npu/launch/observer.h"

namespace anypu::npu {
namespace {

struct OwnedSegment {
  int device;
  runtime::PoolId pool;
};

std::mutex owners_mutex;
auto& segment_owners = *new std::map<runtime::PoolId, const SegmentOwner>();
auto& owned_segments = *new std::map<const char*, OwnedSegment>();

template <typename Question>
bool holds_on_some_device(Question question) {
  for (int index = 0; index < runtime::Runtime::device_count(); ++index) {
    if (question(runtime_device(index).allocator())) return true;
  }
  return false;
}

class SleepObserver final : public LaunchObserver {
 public:
  std::unique_ptr<Work> observe(const runtime::Stream& /*stream*/, const Launch& launch,
                                std::unique_ptr<Work> work) override {
    for (const Access& access : launch.accesses) {
      TORCH_CHECK(!holds_on_some_device([&](const auto& memory) { return memory.is_asleep(access.first); }),
                  launch.name, " uses a tensor whose memory is asleep, so a card would fault. Wake it first.",
                  pta_error(ErrorCode::kPointer));
    }
    return work;
  }
};
auto& sleep_observer = *new SleepObserver();

void update_sleep_observer() {
  sleep_observer.set_active(
      holds_on_some_device([](const auto& memory) { return memory.bytes_asleep() > 0; }));
}

}  // namespace

void give_pool_to(int device, runtime::PoolId pool, SegmentOwner owner) {
  runtime_device(device).allocator().let_pool_sleep(pool);
  const std::lock_guard lock(owners_mutex);
  segment_owners.emplace(pool, std::move(owner));
}

void tell_owner_of(const runtime::Block& block) {
  const auto page = block.owner->page_at(block.address);
  if (!page) return;
  // Running short of memory empties the cache, and the new segment may lie where an old one did.
  tell_owners_of_returned_segments();
  std::unique_lock lock(owners_mutex);
  const int device = block.stream->device();
  if (!owned_segments.try_emplace(page->segment, OwnedSegment{device, block.pool->id()}).second) return;
  const SegmentOwner& owner = segment_owners.at(block.pool->id());
  lock.unlock();
  owner.on_made(device, page->segment_size, reinterpret_cast<uintptr_t>(page->segment));
}

void tell_owners_of_returned_segments() {
  std::vector<std::pair<const SegmentOwner*, const char*>> returned;
  std::unique_lock lock(owners_mutex);
  std::erase_if(owned_segments, [&](const auto& entry) {
    const auto& [address, segment] = entry;
    if (runtime_device(segment.device).allocator().pool_of_segment(address) == segment.pool) return false;
    returned.emplace_back(&segment_owners.at(segment.pool), address);
    return true;
  });
  lock.unlock();
  if (!returned.empty()) update_sleep_observer();
  for (const auto& [owner, address] : returned) owner->on_returned(reinterpret_cast<uintptr_t>(address));
}

void set_asleep(int device, uintptr_t address, bool asleep) {
  try {
    runtime_device(device).allocator().set_asleep(reinterpret_cast<void*>(address), asleep);
  } catch (const OutOfMemory& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  }
  update_sleep_observer();
}

void observe_sleep() { sleep_observer.add(); }

bool copy_raw_bytes(uintptr_t to, uintptr_t from, size_t bytes, bool to_device, bool from_device) {
  if (bytes == 0) return true;
  const auto* target = reinterpret_cast<const char*>(to);
  const auto* source = reinterpret_cast<const char*>(from);
  const auto is_mapped = [&](const char* address) {
    return holds_on_some_device([&](const auto& memory) { return memory.owns(address, bytes); });
  };
  if (to == 0 || from == 0 || (to_device && !is_mapped(target)) || (from_device && !is_mapped(source)))
    return false;
  if (runtime::Sanitizer* sanitizer = runtime::Runtime::sanitizer()) {
    sanitizer->host_uses("acl.rt.memcpy", current_source_line().text, {{source, bytes}, false});
    sanitizer->host_uses("acl.rt.memcpy", current_source_line().text, {{target, bytes}, true});
    sanitizer->keep_contents(target);
  }
  const auto copy = runtime::make_task([&] {
    const KernelScope scope;
    executor().copy(alias_of_bytes(target, bytes), alias_of_bytes(source, bytes));
    executor().finish_issued_work();
  });
  runtime::current_stream(runtime::current_device()).queue().run_here(*copy);
  return true;
}

}  // namespace anypu::npu
