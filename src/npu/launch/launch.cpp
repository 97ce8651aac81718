#include "npu/launch/launch.h"

#include "npu/executors/host/thread_team.h"
#include "npu/faults/faults.h"
#include "npu/findings/findings.h"
#include "npu/findings/source_line.h"
#include "npu/graph/graph.h"
#include "npu/kernels/kernel_warnings.h"
#include "npu/profiler/profiler.h"

namespace anypu::npu {
namespace {

void announce(const runtime::Stream& stream, const char* name, c10::ArrayRef<Access> accesses,
              bool collective) {
  if (stream.sanitizer() == nullptr) return;
  std::vector<runtime::Use> uses;
  uses.reserve(accesses.size());
  for (const Access& access : accesses) uses.push_back(access.as_use());
  look_for_races(stream, name, uses, collective);
}

}  // namespace

void launch_task(const runtime::Stream& stream, const char* name, c10::ArrayRef<Access> accesses,
                 std::unique_ptr<runtime::Task> task, WorkSize size) {
  if (size != WorkSize::kTiny && !on_gpu()) leave_cores_to_streams();
  if (faults_armed()) task = with_faults(stream, name, accesses, std::move(task));
  task->name = name;
  if (Recording* recording = Recording::of(stream)) return recording->add(std::move(task), accesses);
  announce(stream, name, accesses, task->may_block);
  task = profiled(stream, std::move(task));
  if (size != WorkSize::kTiny || !stream.queue().run_if_idle(*task)) stream.queue().submit(std::move(task));

  issue_kernel_warnings();
}

bool run_unannounced(const runtime::Stream& stream, const char* name, runtime::Task& task) {
  task.name = name;
  if (!may_run_unannounced(stream) || !stream.queue().run_if_idle(task)) return false;
  issue_kernel_warnings();
  return true;
}

void launch_and_wait(const runtime::Stream& stream, const char* name, c10::ArrayRef<Access> accesses,
                     c10::function_ref<void()> work) {
  if (stream.capture() != nullptr)
    runtime::refuse_during_capture(c10::str(name, ", which makes the host wait,").c_str());
  announce(stream, name, accesses, /*collective=*/false);
  if (!runtime::Runtime::operators_block()) note_host_sync(name);
  stream.synchronize();
  issue_kernel_warnings();
  auto task = runtime::make_task(work);
  if (faults_armed()) task = with_faults(stream, name, accesses, std::move(task));
  task->name = name;
  stream.queue().run_here(*profiled(stream, std::move(task)));
  // A GPU has only been told of the work.
  if (on_gpu() && runtime::Runtime::operators_block()) stream.synchronize();
}

void look_for_races(const runtime::Stream& stream, const char* name, std::span<const runtime::Use> uses,
                    bool collective) {
  if (runtime::Sanitizer* sanitizer = stream.sanitizer()) {
    sanitizer->launching(
        {.operation = name, .site = current_source_line().text, .stream = &stream, .collective = collective},
        uses);
  }
}

bool may_run_unannounced(const runtime::Stream& stream) {
  return stream.sanitizer() == nullptr && stream.capture() == nullptr && !is_profiling() && !faults_armed();
}

void run_as_task(c10::function_ref<void()> work) {
  const c10::WarningUtils::WarningHandlerGuard warnings(deferring_warning_handler());
  try {
    work();
  } catch (const c10::Error& error) {
    throw std::runtime_error(error.what_without_backtrace());
  }
}

}  // namespace anypu::npu
