#pragma once

#include <chrono>

#include <c10/util/FunctionRef.h>

namespace anypu::vendor_ops::afd {

// On a stream's thread: sleeps until `is_ready`. Returns false if the process is ending. Throws after
// HCCL_EXEC_TIMEOUT seconds, where a card would spin for ever.
bool poll_flags(const char* awaited, c10::function_ref<bool()> is_ready);

// Ends all such waits, now and later, so that the process can exit.
void stop_polling();

}  // namespace anypu::vendor_ops::afd
