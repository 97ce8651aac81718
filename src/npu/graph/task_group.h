#pragma once

#include <memory>
#include <vector>

#include "npu/launch/recording.h"

// Replacing some of a graph's launches, which is how a captured call gets new host arguments. Thread-safe.
namespace anypu::npu {

struct TaskGroup {
  std::weak_ptr<Recording> recording;
  std::vector<size_t> launches;
};

// During a capture. The group is what is launched on the stream between the two.
void begin_task_group(const runtime::Stream& stream);
std::shared_ptr<TaskGroup> end_task_group(const runtime::Stream& stream);

// What is launched on the stream between the two does not run. It takes the group's place when the stream
// gets there, also in a replay that is under way.
void begin_task_update(const runtime::Stream& stream, std::shared_ptr<TaskGroup> group);
void end_task_update(const runtime::Stream& stream);
// Ends it, and leaves the group as it was.
void drop_task_update(const runtime::Stream& stream);
bool is_updating(const runtime::Stream& stream);

}  // namespace anypu::npu
