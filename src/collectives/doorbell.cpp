#include "collectives/doorbell.h"

#include <climits>
#include <ctime>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace anypu::collectives {

// std::atomic::wait is not used because it works within one process only.
bool Doorbell::sleep(const std::function<bool()>& ready, Timeout limit) {
  const uint32_t rings = rings_.load();
  sleepers_.fetch_add(1);
  const bool was_ready = ready();
  if (!was_ready) {
    const timespec duration{limit.count() / 1000, limit.count() % 1000 * 1'000'000};
    syscall(SYS_futex, &rings_, FUTEX_WAIT, rings, &duration, nullptr, 0);
  }
  sleepers_.fetch_sub(1);
  return was_ready || ready();
}

void Doorbell::wake() {
  rings_.fetch_add(1);
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace anypu::collectives
