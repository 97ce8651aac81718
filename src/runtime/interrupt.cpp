#include "runtime/interrupt.h"

namespace anypu::runtime {
namespace {

WaitHooks wait_hooks;

}  // namespace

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

}  // namespace anypu::runtime
