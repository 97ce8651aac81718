#pragma once

#include <cstdint>
#include <string>

#include "anypu/memory.h"

// The CPU as a device, and this process among others, from Linux's /proc and /sys.
namespace anypu::portable {

DeviceProperties host_properties();

// `root` is the folder that holds proc/ and sys/.
Memory host_memory(const std::string& root = "");
void reset_host_peak_memory();
void trim_host_memory();

// Equal for processes on one host.
int64_t host_id();

struct ProcessId {
  // Equal for processes that can see each other's ids.
  int64_t scope;
  int64_t pid;
  // Tells the process from a later one with the same id.
  int64_t start_time;
};
ProcessId this_process();
// Only for a process in this one's scope.
bool is_running(const ProcessId& process);

}  // namespace anypu::portable
