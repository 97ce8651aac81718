#include "vendor_ops/afd/polling.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "base/interrupt.h"
#include "base/text.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops::afd {
namespace {

// The variable's default on a card.
constexpr double kPollingSeconds = 1836;

std::atomic<bool> polling_is_stopped = false;

}  // namespace

bool poll_flags(const char* awaited, c10::function_ref<bool()> is_ready) {
  using std::chrono::steady_clock;
  const double given = parse_number<double>(variable("HCCL_EXEC_TIMEOUT").value_or("")).value_or(0);
  const std::chrono::duration<double> limit(given > 0 ? given : kPollingSeconds);
  const auto start = steady_clock::now();
  for (std::chrono::microseconds pause(20); !is_ready();
       pause = std::min<std::chrono::microseconds>(pause * 2, std::chrono::milliseconds(1))) {
    if (polling_is_stopped || work_abandoned()) return false;
    ANYPU_EXPECT_OR(kTimeout, steady_clock::now() - start < limit, "it has waited ", limit.count(), " s for ",
                    awaited, ", so a card would hang here. HCCL_EXEC_TIMEOUT sets how many seconds to wait");
    std::this_thread::sleep_for(pause);
  }
  return true;
}

void stop_polling() { polling_is_stopped = true; }

}  // namespace anypu::vendor_ops::afd
