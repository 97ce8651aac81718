#include "npu/graph/task_group.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "npu/device/special_streams.h"
#include "npu/errors.h"

namespace anypu::npu {
namespace {

// The numbers in the messages of the vendor's runtime.
constexpr int kCapturedCode = 107027, kNotCapturedCode = 107029, kGroupStatusCode = 107033,
              kOtherTasksCode = 507000;

struct TaskUpdate {
  std::shared_ptr<TaskGroup> group;
  // It takes the stream's launches as a capture does.
  std::shared_ptr<Recording> replacement;
};

std::mutex task_updates_mutex;
auto& task_updates = *new std::map<const runtime::Stream*, TaskUpdate>();

void require_of_tasks(bool holds, const char* call, const std::string& otherwise, int code) {
  TORCH_CHECK(holds, call, ": ", otherwise, ", error code is ", code, pta_error(ErrorCode::kAcl));
}

Recording& capture_for_group(const runtime::Stream& stream, const char* call) {
  require_of_tasks(!is_updating(stream), call, "the stream is updating a task group", kGroupStatusCode);
  require_of_tasks(stream.capture() != nullptr, call, "the stream is not being captured", kNotCapturedCode);
  return *Recording::of(stream);
}

}  // namespace

void begin_task_group(const runtime::Stream& stream) {
  const char* const call = "graph_task_group_begin";
  require_of_tasks(capture_for_group(stream, call).open_group(stream), call,
                   "a task group is open on the stream already", kGroupStatusCode);
}

std::shared_ptr<TaskGroup> end_task_group(const runtime::Stream& stream) {
  const char* const call = "graph_task_group_end";
  Recording& recording = capture_for_group(stream, call);
  auto launches = recording.close_group(stream);
  require_of_tasks(launches.has_value(), call, "no task group is open on the stream", kGroupStatusCode);
  return std::make_shared<TaskGroup>(
      TaskGroup{std::static_pointer_cast<Recording>(recording.shared_from_this()),
                std::move(launches).value_or(std::vector<size_t>())});
}

void begin_task_update(const runtime::Stream& stream, std::shared_ptr<TaskGroup> group) {
  const char* const call = "graph_task_update_begin";
  check_not_external(stream, call);
  TORCH_CHECK(group && !group->recording.expired(), call, ": the task group's graph has been reset or freed",
              pta_error(ErrorCode::kPointer));
  const std::lock_guard lock(task_updates_mutex);
  const auto is_in_the_way = [&](const auto& open) {
    return open.first == &stream || open.second.group == group;
  };
  require_of_tasks(std::ranges::none_of(task_updates, is_in_the_way), call,
                   "the stream or the group is in an update already", kGroupStatusCode);
  require_of_tasks(stream.capture() == nullptr, call, "the stream is being captured", kCapturedCode);
  auto replacement = std::make_shared<Recording>(runtime::PoolId());
  replacement->join(stream);
  task_updates[&stream] = {std::move(group), std::move(replacement)};
}

void end_task_update(const runtime::Stream& stream) {
  const char* const call = "graph_task_update_end";
  std::unique_lock lock(task_updates_mutex);
  const auto open = task_updates.extract(&stream);
  lock.unlock();
  require_of_tasks(!open.empty(), call, "the stream is not updating a task group", kGroupStatusCode);
  const auto& [group, replacement] = open.mapped();
  replacement->finish();

  const std::shared_ptr<Recording> recording = group->recording.lock();
  TORCH_CHECK(recording, call, ": the task group's graph has been reset or freed",
              pta_error(ErrorCode::kPointer));
  const std::vector<const char*> names = replacement->names();
  require_of_tasks(names.size() == group->launches.size(), call,
                   c10::str("the group has ", group->launches.size(), " launches and its update has ",
                            names.size(), " (", c10::Join(", ", names), "). Call the same operators in both"),
                   kOtherTasksCode);
  recording->replace(group->launches, *replacement, stream);
}

void drop_task_update(const runtime::Stream& stream) {
  const std::lock_guard lock(task_updates_mutex);
  task_updates.erase(&stream);
}

bool is_updating(const runtime::Stream& stream) {
  const std::lock_guard lock(task_updates_mutex);
  return task_updates.contains(&stream);
}

}  // namespace anypu::npu
