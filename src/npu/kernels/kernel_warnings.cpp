#include "npu/kernels/kernel_warnings.h"

#include <atomic>
#include <mutex>
#include <vector>

namespace anypu::npu {
namespace {

struct WarningMailbox final : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    const std::lock_guard lock(mutex);
    kept.push_back(warning);
    has_mail = true;
  }

  std::atomic<bool> has_mail{false};
  std::mutex mutex;
  std::vector<c10::Warning> kept;
};

WarningMailbox& mailbox = *new WarningMailbox();

}  // namespace

c10::WarningHandler* deferring_warning_handler() { return &mailbox; }

void issue_kernel_warnings() {
  if (!mailbox.has_mail.load(std::memory_order_relaxed)) return;
  std::vector<c10::Warning> warnings;
  {
    const std::lock_guard lock(mailbox.mutex);
    warnings.swap(mailbox.kept);
    mailbox.has_mail = false;
  }
  for (const c10::Warning& warning : warnings) c10::warn(warning);
}

}  // namespace anypu::npu
