#include "npu/device/special_streams.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "npu/errors.h"
#include "npu/findings/findings.h"
#include "npu/handles.h"

namespace anypu::npu {
namespace {

constexpr size_t kSyncLaunchStreams = 4;

struct SpecialStreams {
  std::mutex mutex;
  std::set<const runtime::Stream*> external;
  // For each device. The next one stands first.
  std::map<int, std::vector<const runtime::Stream*>> sync_launch;
};
SpecialStreams& special_streams = *new SpecialStreams();

}  // namespace

const runtime::Stream& create_external_stream(int device) {
  const runtime::Stream& stream = runtime_device(device).borrow_stream();
  TORCH_CHECK(stream.id() >= runtime::Device::kStreams, "npu:", stream.device(), " has no more streams",
              pta_error(ErrorCode::kUnavailable));
  const std::lock_guard lock(special_streams.mutex);
  special_streams.external.insert(&stream);
  return stream;
}

bool destroy_external_stream(uintptr_t handle) {
  const auto* stream = reinterpret_cast<const runtime::Stream*>(handle);
  {
    const std::lock_guard lock(special_streams.mutex);
    if (special_streams.external.erase(stream) == 0) return false;
  }
  stream->drain();
  runtime_device(stream->device()).return_stream(*stream);
  return true;
}

const runtime::Stream& stream_of_handle(int device, uintptr_t handle) {
  const runtime::Device& owner = runtime_device(device);
  for (int id = 0; id < owner.stream_count(); ++id) {
    if (reinterpret_cast<uintptr_t>(&owner.stream(id)) == handle) return owner.stream(id);
  }
  TORCH_CHECK(false, handle, " is not the handle of a stream of npu:", index_or_current(device),
              pta_error(ErrorCode::kParam));
}

void refuse_for_external_stream(const char* operation, const char* words) {
  note_finding({.rule = runtime::Rule::kStreamLimit,
                .operation = operation,
                .card_does = "A card does not allow this for an external stream.",
                .evidence = "Ascend/pytorch torch_npu/csrc/core/npu/NPUStream.cpp",
                .instead = "Wait with torch.npu.synchronize(), or use a torch.npu.Stream.",
                .error = {.module = ErrorModule::kPta, .words = words},
                .always_raises = true});
}

void check_not_external(const runtime::Stream& stream, const char* operation, const char* words) {
  if (stream.id() < runtime::Device::kStreams) return;
  {
    const std::lock_guard lock(special_streams.mutex);
    if (!special_streams.external.contains(&stream)) return;
  }
  refuse_for_external_stream(operation, words);
}

const runtime::Stream& next_sync_launch_stream(int device) {
  runtime::Device& owner = runtime_device(device);
  const std::lock_guard lock(special_streams.mutex);
  std::vector<const runtime::Stream*>& pool = special_streams.sync_launch[index_or_current(device)];
  while (pool.size() < kSyncLaunchStreams) pool.push_back(&owner.borrow_stream());
  std::ranges::rotate(pool, pool.begin() + 1);
  return *pool.back();
}

}  // namespace anypu::npu
