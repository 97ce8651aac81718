#include "npu/ipc/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <system_error>
#include <thread>
#include <unistd.h>

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include "npu/errors.h"

namespace anypu::npu {
namespace {

// No file is this long, so its lock can stand for the right to add a slot.
constexpr SharedFile::Slot kGrowthSlot = INT64_MAX - 1;

struct OpenFiles {
  std::mutex mutex;
  std::map<ino_t, std::weak_ptr<SharedFile>> by_inode;
};

OpenFiles& open_files() {
  static auto& files = *new OpenFiles();
  return files;
}

struct flock range_of(SharedFile::Slot slot, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
}

bool set_lock(int descriptor, int command, SharedFile::Slot slot, short type) {
  struct flock range = range_of(slot, type);
  return TEMP_FAILURE_RETRY(fcntl(descriptor, command, &range)) == 0;
}

}  // namespace

void check_sharing_call(bool succeeded, const char* purpose) {
  const int cause = errno;
  TORCH_CHECK(succeeded, "Sharing between processes: cannot ", purpose, ": ",
              std::generic_category().message(cause), pta_error(ErrorCode::kSystemCall));
}

std::shared_ptr<SharedFile> SharedFile::create(size_t payload_bytes) {
  const int descriptor = memfd_create("anypu-sharing", MFD_CLOEXEC);
  check_sharing_call(descriptor >= 0, "create a memory file");
  struct stat facts{};
  const bool inspected = fstat(descriptor, &facts) == 0;
  auto file = std::make_shared<SharedFile>(descriptor, facts.st_ino);
  check_sharing_call(inspected && fchmod(descriptor, S_IRUSR | S_IWUSR) == 0 &&
                         ftruncate(descriptor, static_cast<off_t>(payload_bytes)) == 0,
                     "prepare a memory file");
  const std::lock_guard lock(open_files().mutex);
  open_files().by_inode[facts.st_ino] = file;
  return file;
}

std::shared_ptr<SharedFile> SharedFile::open(const Address& address) {
  const auto [process, number, inode] = address;
  auto& [mutex, by_inode] = open_files();
  std::unique_lock lock(mutex);
  while (by_inode.contains(inode)) {
    if (auto file = by_inode[inode].lock()) return file;
    // Another thread is closing it.
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }
  // The number may have passed to another file, which O_PATH lets us look at without opening it.
  const int link = ::open(c10::str("/proc/", process, "/fd/", number).c_str(), O_PATH | O_CLOEXEC);
  check_sharing_call(link >= 0 || errno == ENOENT, "reach the sender's memory file");
  const auto finally = c10::make_scope_exit([link] { link < 0 || close(link); });
  struct stat facts{};
  TORCH_CHECK(link >= 0 && fstat(link, &facts) == 0 && facts.st_ino == inode && facts.st_nlink == 0,
              "Process ", process,
              " has exited, or no longer shares this npu tensor or event. A sender must stay until it has "
              "been received",
              pta_error(ErrorCode::kNotFound));
  const int descriptor = ::open(c10::str("/proc/self/fd/", link).c_str(), O_RDWR | O_CLOEXEC);
  check_sharing_call(descriptor >= 0, "open the sender's memory file");
  auto file = std::make_shared<SharedFile>(descriptor, inode);
  by_inode[inode] = file;
  return file;
}

SharedFile::~SharedFile() {
  const std::lock_guard lock(open_files().mutex);
  close(descriptor_);
  open_files().by_inode.erase(inode_);
}

SharedFile::Address SharedFile::address() const { return {getpid(), descriptor_, inode_}; }

SharedFile::Hold SharedFile::add_slot(const std::shared_ptr<SharedFile>& file) {
  const int descriptor = file->descriptor_;
  const std::lock_guard lock(file->growth_mutex_);
  check_sharing_call(set_lock(descriptor, F_SETLKW, kGrowthSlot, F_WRLCK), "lock a memory file");
  const auto finally = c10::make_scope_exit([=] { set_lock(descriptor, F_SETLK, kGrowthSlot, F_UNLCK); });
  // Held before it exists, so that nobody finds it abandoned.
  Hold hold(file, file->last_slot() + 1);
  file->mark(hold.slot(), Mark::kNone);
  return hold;
}

SharedFile::Slot SharedFile::last_slot() const {
  struct stat facts{};
  check_sharing_call(fstat(descriptor_, &facts) == 0, "inspect a memory file");
  return facts.st_size - 1;
}

SharedFile::Mark SharedFile::mark_of(Slot slot) const {
  Mark mark = Mark::kNone;
  check_sharing_call(pread(descriptor_, &mark, 1, slot) >= 0, "read a memory file");
  return mark;
}

void SharedFile::mark(Slot slot, Mark mark) const {
  check_sharing_call(pwrite(descriptor_, &mark, 1, slot) == 1, "write to a memory file");
}

bool SharedFile::is_held(Slot slot) {
  // The kernel reports only the holds of other processes.
  if (const std::lock_guard lock(holds_mutex_); holds_.contains(slot)) return true;
  struct flock range = range_of(slot, F_WRLCK);
  check_sharing_call(fcntl(descriptor_, F_GETLK, &range) == 0, "test a lock");
  return range.l_type != F_UNLCK;
}

bool SharedFile::mark_unless_held(Slot slot, Mark mark) {
  const std::lock_guard lock(holds_mutex_);
  if (holds_.contains(slot) || !set_lock(descriptor_, F_SETLK, slot, F_WRLCK)) return false;
  const auto finally = c10::make_scope_exit([&] { set_lock(descriptor_, F_SETLK, slot, F_UNLCK); });
  this->mark(slot, mark);
  return true;
}

SharedFile::Hold::Hold(std::shared_ptr<SharedFile> file, Slot slot) : file_(std::move(file)), slot_(slot) {
  const std::lock_guard lock(file_->holds_mutex_);
  check_sharing_call(set_lock(file_->descriptor_, F_SETLKW, slot, F_RDLCK), "lock a memory file");
  ++file_->holds_[slot];
}

SharedFile::Hold::~Hold() {
  if (!file_) return;
  const std::lock_guard lock(file_->holds_mutex_);
  if (--file_->holds_[slot_] > 0) return;
  file_->holds_.erase(slot_);
  set_lock(file_->descriptor_, F_SETLK, slot_, F_UNLCK);
}

}  // namespace anypu::npu
