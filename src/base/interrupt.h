#pragma once

#include <chrono>
#include <functional>

namespace anypu {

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

// From now on queued tasks are dropped instead of run, and a task that blocks should give up. For a process
// that exits on an error.
void abandon_work();
bool work_abandoned();

}  // namespace anypu
