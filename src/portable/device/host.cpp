#include "portable/device/host.h"

#include <filesystem>
#include <fstream>
#include <malloc.h>
#include <sched.h>
#include <sstream>
#include <sys/utsname.h>
#include <unistd.h>

#include <c10/util/Exception.h>

#include "portable/text.h"

namespace anypu::portable {
namespace {

std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// The rest of the first line that starts with `key`, after any colon and spaces.
std::string_view line_after(std::string_view text, std::string_view key) {
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (!line.starts_with(key)) continue;
    const size_t value = line.find_first_not_of(": \t", key.size());
    if (value != std::string_view::npos && value > key.size()) return line.substr(value);
  }
  return {};
}

std::optional<int64_t> bytes_after(std::string_view text, std::string_view key) {
  const std::string_view value = line_after(text, key);
  const auto number = to_integer(value.substr(0, value.find(' ')));
  return number && value.ends_with("kB") ? *number * 1024 : number;
}

void lower_to(std::optional<int64_t>& figure, int64_t bound) {
  figure = std::min(figure.value_or(bound), bound);
}

struct CgroupFiles {
  const char* controllers;
  const char* mount;
  const char* limit;
  const char* usage;
  const char* reclaimable;
};
constexpr CgroupFiles kCgroupVersions[] = {
    {"::", "/sys/fs/cgroup", "/memory.max", "/memory.current", "inactive_file"},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
     "total_inactive_file"},
};

void apply_cgroup_limit(const std::string& folder, const CgroupFiles& files, Memory& memory) {
  const auto limit = to_integer(read_file(folder + files.limit));
  // Version 1 writes "no limit" as a number near the largest.
  if (!limit || *limit > (int64_t{1} << 62)) return;
  lower_to(memory.total, *limit);
  const int64_t used = to_integer(read_file(folder + files.usage)).value_or(0) -
                       bytes_after(read_file(folder + "/memory.stat"), files.reclaimable).value_or(0);
  lower_to(memory.free, std::clamp<int64_t>(*limit - used, 0, *limit));
}

// Any ancestor may hold the limit, and a container often sees its own group as the root.
void apply_cgroup_limits(const std::string& root, Memory& memory) {
  const std::string groups = read_file(root + "/proc/self/cgroup");
  for (const CgroupFiles& files : kCgroupVersions) {
    const size_t found = groups.find(std::string(files.controllers) + "/");
    if (found == std::string::npos) continue;
    const size_t start = groups.find('/', found);
    std::string path = groups.substr(start, groups.find('\n', start) - start);
    const std::string mount = root + files.mount;
    for (; path.size() > 1; path.resize(path.rfind('/'))) apply_cgroup_limit(mount + path, files, memory);
    apply_cgroup_limit(mount, files, memory);
  }
}

std::string processor_name() {
  const std::string cpuinfo = read_file("/proc/cpuinfo");
  for (const char* key : {"model name", "Model", "Hardware"}) {
    if (const auto name = trim(line_after(cpuinfo, key)); !name.empty()) return std::string(name);
  }
  utsname system{};
  uname(&system);
  return system.machine;
}

// Empty for a process that has ended, whether or not its parent has collected it.
std::optional<int64_t> start_time_of(int64_t pid) {
  const std::string stat = read_file("/proc/" + std::to_string(pid) + "/stat");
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
  return static_cast<int64_t>(std::hash<std::string>()(read_file("/proc/sys/kernel/random/boot_id") + text));
}

}  // namespace

DeviceProperties host_properties() {
  static const std::string name = processor_name();
  cpu_set_t usable;
  const bool known = sched_getaffinity(0, sizeof usable, &usable) == 0;
  return {name, host_memory().total, known ? CPU_COUNT(&usable) : sysconf(_SC_NPROCESSORS_ONLN)};
}

Memory host_memory(const std::string& root) {
  const std::string process = read_file(root + "/proc/self/status");
  const std::string system = read_file(root + "/proc/meminfo");
  const auto resident = bytes_after(process, "VmRSS");
  const auto peak = bytes_after(process, "VmHWM");
  Memory memory{
      resident, resident, peak, peak, bytes_after(system, "MemAvailable"), bytes_after(system, "MemTotal")};
  apply_cgroup_limits(root, memory);
  return memory;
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

int64_t host_id() { return hash_with_boot_id(read_file("/proc/sys/kernel/hostname")); }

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
