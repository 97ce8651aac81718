#include "runtime/memory/promises.h"

#include <algorithm>
#include <fcntl.h>

#include "base/system.h"

namespace anypu::runtime {
namespace {

// Each process has a range of the file, in which a byte stands for a KiB.
constexpr int64_t kRangeOfProcess = int64_t{1} << 40;
constexpr int64_t kProcessIds = int64_t{1} << 22;

flock lock_of(short type, int64_t start, int64_t length) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
}

}  // namespace

Promises::Promises(const std::string& shared_file) : file_(open(shared_file.c_str(), O_RDONLY | O_CLOEXEC)) {}

void Promises::publish(uint64_t mapped_bytes) const {
  if (getpid() != owner_) return;
  const int64_t start = owner_ * kRangeOfProcess;
  // A length of 0 would reach to the end of the file.
  const int64_t length = std::clamp<int64_t>(mapped_bytes >> 10, 1, kRangeOfProcess - 1);
  for (flock lock :
       {lock_of(F_RDLCK, start, length), lock_of(F_UNLCK, start + length, kRangeOfProcess - length)})
    fcntl(file_.get(), F_OFD_SETLK, &lock);
}

void Promises::find_others(int64_t first_process, int64_t end_process, std::vector<Promise>& found) const {
  if (first_process >= end_process) return;
  flock lock =
      lock_of(F_WRLCK, first_process * kRangeOfProcess, (end_process - first_process) * kRangeOfProcess);
  if (fcntl(file_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return;
  const int64_t process = lock.l_start / kRangeOfProcess;
  // Some other program's lock.
  if (process < first_process) return;
  if (process != owner_) found.push_back({process, static_cast<uint64_t>(lock.l_len) << 10});
  find_others(first_process, process, found);
  find_others(process + 1, end_process, found);
}

uint64_t Promises::mapped_by_others() const {
  std::vector<Promise> others;
  find_others(1, kProcessIds, others);
  uint64_t mapped = 0;
  for (const Promise& promise : others) mapped += promise.bytes;
  return mapped;
}

uint64_t Promises::untouched_by_others() const {
  std::vector<Promise> others;
  find_others(1, kProcessIds, others);
  const std::string own_cgroups = read_system_file("/proc/self/cgroup");
  uint64_t untouched = 0;
  for (const auto& [process, bytes] : others) {
    const std::string folder = "/proc/" + std::to_string(process);
    const auto resident = bytes_after(read_system_file(folder + "/status"), "VmRSS");
    if (resident && read_system_file(folder + "/cgroup") == own_cgroups)
      untouched += bytes - std::min<uint64_t>(bytes, *resident);
  }
  return untouched;
}

}  // namespace anypu::runtime
