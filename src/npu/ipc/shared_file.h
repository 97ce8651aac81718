#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <sys/types.h>
#include <tuple>

namespace anypu::npu {

// A memory file without a name, which vanishes with the last process that has it open. After its payload come
// slots of one byte. A slot has a mark, and processes can hold it; the kernel ends the holds of a dead one.
// Thread-safe.
class SharedFile {
 public:
  // The process, descriptor and inode by which others open it. Good while that process keeps the file.
  using Address = std::tuple<pid_t, int, ino_t>;
  using Slot = int64_t;
  enum class Mark : char { kNone, kReached, kReceived, kReturned };

  // Holds a slot for as long as it lives.
  class Hold {
   public:
    Hold(std::shared_ptr<SharedFile> file, Slot slot);
    Hold(Hold&&) = default;
    ~Hold();

    SharedFile& file() const { return *file_; }
    Slot slot() const { return slot_; }

   private:
    std::shared_ptr<SharedFile> file_;
    Slot slot_;
  };

  static std::shared_ptr<SharedFile> create(size_t payload_bytes);
  // Gives the same object for the same file, since closing any descriptor would end the process's holds.
  static std::shared_ptr<SharedFile> open(const Address& address);
  static Hold add_slot(const std::shared_ptr<SharedFile>& file);

  SharedFile(int descriptor, ino_t inode) : descriptor_(descriptor), inode_(inode) {}
  ~SharedFile();

  Address address() const;
  int descriptor() const { return descriptor_; }
  // Negative if the file is empty.
  Slot last_slot() const;
  Mark mark_of(Slot slot) const;
  void mark(Slot slot, Mark mark) const;
  bool is_held(Slot slot);
  // In one step, so that whoever holds the slot later finds the mark.
  bool mark_unless_held(Slot slot, Mark mark);

 private:
  const int descriptor_;
  const ino_t inode_;
  std::mutex growth_mutex_;
  std::mutex holds_mutex_;
  std::map<Slot, int> holds_;
};

// Throws the error of a failed system call, from errno.
void check_sharing_call(bool succeeded, const char* purpose);

}  // namespace anypu::npu
