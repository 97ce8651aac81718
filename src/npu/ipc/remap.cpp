#include "npu/ipc/remap.h"

#include <atomic>
#include <csignal>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

#include <c10/util/ScopeExit.h>

// Draining the device would not do instead of write protection: a multiprocessing queue pickles on a thread
// of its own, while the program goes on launching work on the segment's other tensors.
namespace anypu::npu {
namespace {

// Odd while pages are being moved.
std::atomic<uint64_t> move_phase{0};
struct sigaction earlier_fault_action{};

// Returning repeats the access. Each thread may do so once after a move; any other fault is not ours.
void on_fault(int signal, siginfo_t* info, void* /*context*/) {
  if (info->si_code == SEGV_ACCERR) {
    static constinit thread_local uint64_t repeated_in = 0;
    const timespec pause{.tv_nsec = 100'000};
    uint64_t phase = 0;
    while ((phase = move_phase.load()) % 2 == 1) nanosleep(&pause, nullptr);
    if (std::exchange(repeated_in, phase) != phase) return;
  }
  // Passed on only once, since that handler may pass it back.
  const struct sigaction earlier = std::exchange(earlier_fault_action, {});
  sigaction(signal, &earlier, nullptr);
  if (info->si_code <= 0) raise(signal);
}

// The handler stays, because a thread may get to its fault long after the move.
void catch_faults() {
  struct sigaction ours{}, current{};
  sigaction(SIGSEGV, nullptr, &current);
  if (current.sa_sigaction == on_fault) return;
  earlier_fault_action = current;
  ours.sa_sigaction = on_fault;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  check_sharing_call(sigaction(SIGSEGV, &ours, nullptr) == 0, "handle faults");
}

}  // namespace

char* map_shared(const SharedFile& file, size_t bytes, char* in_place_of) {
  const int flags = MAP_SHARED | (in_place_of == nullptr ? 0 : MAP_FIXED);
  void* start = mmap(in_place_of, bytes, PROT_READ | PROT_WRITE, flags, file.descriptor(), 0);
  check_sharing_call(start != MAP_FAILED, "map a memory file");
  madvise(start, bytes, MADV_DONTFORK);
  return static_cast<char*>(start);
}

std::shared_ptr<SharedFile> move_into_file(char* start, size_t bytes) {
  auto file = SharedFile::create(bytes);
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  catch_faults();
  ++move_phase;
  const auto finally = c10::make_scope_exit([=] {
    mprotect(start, bytes, PROT_READ | PROT_WRITE);
    ++move_phase;
  });
  check_sharing_call(mprotect(start, bytes, PROT_READ) == 0, "protect device memory");
  for (size_t done = 0; done < bytes;) {
    const ssize_t written =
        TEMP_FAILURE_RETRY(pwrite(file->descriptor(), start + done, bytes - done, static_cast<off_t>(done)));
    check_sharing_call(written > 0, "fill a memory file");
    done += written;
  }
  map_shared(*file, bytes, start);
  return file;
}

}  // namespace anypu::npu
