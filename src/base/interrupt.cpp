#include "base/interrupt.h"

#include <atomic>

namespace anypu {
namespace {

WaitHooks wait_hooks;
std::atomic<bool> abandoned{false};

}  // namespace

bool work_abandoned() { return abandoned.load(std::memory_order_relaxed); }

void abandon_work() { abandoned = true; }

void set_wait_hooks(WaitHooks hooks) { wait_hooks = hooks; }

void wait_interruptibly(const std::function<bool()>& try_wait) {
  const auto loop = [&] {
    while (!try_wait()) {
      if (wait_hooks.check_interrupt) wait_hooks.check_interrupt();
    }
  };
  if (wait_hooks.unlocked) {
    wait_hooks.unlocked(loop);
  } else {
    loop();
  }
}

}  // namespace anypu
