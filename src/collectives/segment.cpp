#include "collectives/segment.h"

#include <algorithm>
#include <fcntl.h>
#include <map>
#include <mutex>
#include <sys/mman.h>
#include <sys/stat.h>

namespace anypu::collectives {
namespace {

std::mutex segments_mutex;

struct flock lock_of(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

[[noreturn]] void throw_no_memory(size_t bytes) {
  throw_errno("cannot get " + std::to_string(bytes) + " bytes of shared memory");
}

}  // namespace

Descriptor Segment::create(size_t bytes) {
  Descriptor file(memfd_create("anypu-collectives", MFD_CLOEXEC));
  if (!file || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw_no_memory(bytes);
  }
  return file;
}

std::shared_ptr<Segment> Segment::attach(Descriptor file, size_t bytes) {
  struct stat facts{};
  if (fstat(file.get(), &facts) != 0) throw_errno("cannot inspect the shared memory");
  if (static_cast<size_t>(facts.st_size) != bytes) {
    throw std::runtime_error("the ranks disagree on the size of the group or of its buffers");
  }
  static auto& by_inode = *new std::map<ino_t, std::weak_ptr<Segment>>;
  const std::lock_guard lock(segments_mutex);
  std::erase_if(by_inode, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Segment> segment = by_inode[facts.st_ino].lock();
  if (segment) {
    segment->duplicates_.push_back(std::move(file));
  } else {
    by_inode[facts.st_ino] = segment = std::make_shared<Segment>(std::move(file), bytes);
  }
  return segment;
}

Segment::Segment(Descriptor file, size_t bytes) : file_(std::move(file)), size_(bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (address == MAP_FAILED) throw_no_memory(bytes);
  data_ = static_cast<std::byte*>(address);
}

Segment::~Segment() { munmap(data_, size_); }

void Segment::reserve(const std::byte* start, size_t bytes) const {
  while (fallocate(file_.get(), 0, start - data_, static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) throw_no_memory(bytes);
  }
}

void Segment::claim(int rank) {
  const struct flock lock = lock_of(rank);
  if (fcntl(file_.get(), F_SETLK, &lock) != 0) throw_errno("cannot lock the shared memory");
  const std::lock_guard guard(segments_mutex);
  claimed_here_.push_back(rank);
}

bool Segment::is_claimed(int rank) const {
  struct flock lock = lock_of(rank);
  if (fcntl(file_.get(), F_GETLK, &lock) != 0) throw_errno("cannot test a lock on the shared memory");
  if (lock.l_type != F_UNLCK) return true;
  // The kernel reports only the locks of other processes.
  const std::lock_guard guard(segments_mutex);
  return std::ranges::find(claimed_here_, rank) != claimed_here_.end();
}

}  // namespace anypu::collectives
