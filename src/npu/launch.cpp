#include "npu/launch.h"

#include "npu/kernel_warnings.h"

namespace anypu::npu {

void launch_task(const runtime::Stream& stream, const char* name, c10::ArrayRef<Access> /*accesses*/,
                 std::unique_ptr<runtime::Task> task, WorkSize size) {
  task->name = name;
  if (size != WorkSize::kTiny || !stream.queue().run_if_idle(*task)) stream.queue().submit(std::move(task));
  issue_kernel_warnings();
}

void launch_and_wait(const runtime::Stream& stream, const char* /*name*/, c10::ArrayRef<Access> /*accesses*/,
                     c10::function_ref<void()> work) {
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
