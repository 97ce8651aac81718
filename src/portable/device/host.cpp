#include "portable/device/host.h"

#include <filesystem>
#include <fstream>
#include <malloc.h>
#include <sched.h>
#include <sstream>
#include <sys/utsname.h>
#include <unistd.h>

#include <c10/util/Exception.h>

#include "base/system.h"
#include "portable/text.h"

namespace anypu::portable {
namespace {

std::string processor_name() {
  const std::string cpuinfo = read_system_file("/proc/cpuinfo");
  for (const char* key : {"model name", "Model", "Hardware"}) {
    if (const auto name = trim(value_after(cpuinfo, key)); !name.empty()) return std::string(name);
  }
  utsname system{};
  uname(&system);
  return system.machine;
}

// Empty for a process that has ended, whether or not its parent has collected it.
std::optional<int64_t> start_time_of(int64_t pid) {
  const std::string stat = read_system_file("/proc/" + std::to_string(pid) + "/stat");
  // The second field is the program's name, which may hold anything.
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string field;
  if (!(fields >> field) || field == "Z" || field == "X") return std::nullopt;
  constexpr int kStateField = 3;
  constexpr int kStartTimeField = 22;
  for (int i = kStateField; i < kStartTimeField; ++i) fields >> field;
  return to_integer(field);
}

int64_t hash_with_boot_id(const std::string& text) {
  return static_cast<int64_t>(
      std::hash<std::string>()(read_system_file("/proc/sys/kernel/random/boot_id") + text));
}

}  // namespace

DeviceProperties host_properties() {
  static const std::string name = processor_name();
  cpu_set_t usable;
  const bool known = sched_getaffinity(0, sizeof usable, &usable) == 0;
  return {name, host_memory().total, known ? CPU_COUNT(&usable) : sysconf(_SC_NPROCESSORS_ONLN)};
}

Memory host_memory(const std::string& root) {
  const std::string process = read_system_file(root + "/proc/self/status");
  const auto resident = bytes_after(process, "VmRSS");
  const auto peak = bytes_after(process, "VmHWM");
  const MachineMemory machine = machine_memory(root);
  return {resident, resident, peak, peak, machine.available, machine.total};
}

void reset_host_peak_memory() {
  std::ofstream control("/proc/self/clear_refs");
  control << "5" << std::flush;
  if (!control) {
    TORCH_WARN_ONCE("reset_peak_memory: this system does not let a process reset its peak");
  }
}

void trim_host_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

int64_t host_id() { return hash_with_boot_id(read_system_file("/proc/sys/kernel/hostname")); }

ProcessId this_process() {
  std::error_code unreadable;
  const std::string pid_namespace = std::filesystem::read_symlink("/proc/self/ns/pid", unreadable);
  // Without a /proc of its own, the process is in a scope that no other shares.
  const auto start_time = start_time_of(getpid());
  const bool visible =
      start_time && std::filesystem::read_symlink("/proc/self", unreadable) == std::to_string(getpid());
  return {hash_with_boot_id(pid_namespace + (visible ? "" : std::to_string(getpid()))), getpid(),
          start_time.value_or(0)};
}

bool is_running(const ProcessId& process) { return start_time_of(process.pid) == process.start_time; }

}  // namespace anypu::portable
