#include "npu/launch.h"

#include "npu/checks/findings.h"
#include "npu/checks/source_line.h"
#include "npu/kernel_warnings.h"

namespace anypu::npu {
namespace {

void look_for_races(const runtime::Stream& stream, const char* name, c10::ArrayRef<Access> accesses,
                    bool collective) {
  runtime::Sanitizer* sanitizer = stream.sanitizer();
  if (sanitizer == nullptr) return;
  std::vector<runtime::Use> uses;
  uses.reserve(accesses.size());
  for (const Access& access : accesses) uses.push_back(access.as_use());
  sanitizer->launching(
      {.operation = name, .site = current_source_line().text, .stream = &stream, .collective = collective},
      uses);
}

}  // namespace

void launch_task(const runtime::Stream& stream, const char* name, c10::ArrayRef<Access> accesses,
                 std::unique_ptr<runtime::Task> task, WorkSize size) {
  look_for_races(stream, name, accesses, task->may_block);
  task->name = name;
  if (size != WorkSize::kTiny || !stream.queue().run_if_idle(*task)) stream.queue().submit(std::move(task));
  issue_kernel_warnings();
}

void launch_and_wait(const runtime::Stream& stream, const char* name, c10::ArrayRef<Access> accesses,
                     c10::function_ref<void()> work) {
  look_for_races(stream, name, accesses, /*collective=*/false);
  if (!runtime::Runtime::operators_block()) note_finding(runtime::Rule::kHostSync, name, "");
  stream.synchronize();
  issue_kernel_warnings();
  work();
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
