#pragma once

#include <c10/core/Stream.h>

#include "npu/ipc/shared_file.h"

namespace anypu::npu {

// Adds a slot that is held until the stream has reached this point, and marked by then.
SharedFile::Slot record_in(const std::shared_ptr<SharedFile>& file, c10::Stream stream);
// Later work on the stream starts after that point. The stream fails if the recording process dies first.
void wait_for_record(std::shared_ptr<SharedFile> file, SharedFile::Slot slot, c10::Stream stream);

// An event that any process with its address can record and wait for. Thread-safe.
class SharedEvent {
 public:
  SharedEvent() : file_(SharedFile::create(0)) {}
  explicit SharedEvent(const SharedFile::Address& address) : file_(SharedFile::open(address)) {}

  SharedFile::Address address() const { return file_->address(); }
  void record(c10::Stream stream) const { record_in(file_, stream); }
  void block(c10::Stream stream) const { wait_for_record(file_, file_->last_slot(), stream); }
  // Both throw if the process that made the latest record died before reaching it.
  bool query() const;
  void synchronize() const;

 private:
  std::shared_ptr<SharedFile> file_;
};

}  // namespace anypu::npu
