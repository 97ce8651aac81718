#pragma once

#include <chrono>
#include <functional>

namespace anypu::runtime {

// How long a blocked caller sleeps before it looks for Ctrl-C.
inline constexpr std::chrono::milliseconds kInterruptPeriod{50};

// Lets an interpreter take part in waits. Set once, before any wait.
struct WaitHooks {
  // Throws if the user has asked to stop.
  void (*check_interrupt)() = nullptr;
  // Calls its argument with the interpreter's lock released.
  void (*unlocked)(const std::function<void()>&) = nullptr;
};
void set_wait_hooks(WaitHooks hooks);

// Calls `try_wait` until it returns true. Each call should give up after about kInterruptPeriod.
// Throws when interrupted. Hold no mutex while calling.
void wait_interruptibly(const std::function<bool()>& try_wait);

}  // namespace anypu::runtime
