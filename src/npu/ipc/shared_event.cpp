#include "npu/ipc/shared_event.h"

#include <thread>

#include "base/interrupt.h"
#include "npu/errors.h"
#include "npu/launch/launch.h"
#include "runtime/streams/capture.h"

namespace anypu::npu {
namespace {

bool is_marked_reached(const SharedFile& file, SharedFile::Slot slot) {
  return slot < 0 || file.mark_of(slot) == SharedFile::Mark::kReached;
}

bool is_record_reached(SharedFile& file, SharedFile::Slot slot) {
  if (is_marked_reached(file, slot)) return true;
  if (file.is_held(slot)) return false;
  // The mark may have come since the first look.
  TORCH_CHECK(is_marked_reached(file, slot),
              "The process that shares this npu event or tensor exited before finishing the work for it",
              pta_error(ErrorCode::kUnavailable));
  return true;
}

// Gives a function that looks once, and then sleeps a little longer than the time before.
auto record_poller(std::shared_ptr<SharedFile> file, SharedFile::Slot slot) {
  return [file = std::move(file), slot, pause = std::chrono::microseconds(20)]() mutable {
    if (is_record_reached(*file, slot)) return true;
    std::this_thread::sleep_for(pause);
    pause = std::min<std::chrono::microseconds>(pause * 2, std::chrono::milliseconds(2));
    return false;
  };
}

void refuse_captured_sharing(c10::Stream stream) {
  if (runtime_stream(stream).capture() != nullptr)
    runtime::refuse_during_capture("Sharing between processes");
}

}  // namespace

SharedFile::Slot record_in(const std::shared_ptr<SharedFile>& file, c10::Stream stream) {
  refuse_captured_sharing(stream);
  SharedFile::Hold hold = SharedFile::add_slot(file);
  const SharedFile::Slot slot = hold.slot();
  auto reach = [hold = std::move(hold)] { hold.file().mark(hold.slot(), SharedFile::Mark::kReached); };
  if (runtime_stream(stream).queue().idle()) {
    reach();
  } else {
    launch(runtime_stream(stream), {.name = "Recording an interprocess event",
                                    .kind = LaunchKind::kSignal,
                                    .work = FunctionWork(std::move(reach))});
  }
  return slot;
}

void wait_for_record(std::shared_ptr<SharedFile> file, SharedFile::Slot slot, c10::Stream stream) {
  refuse_captured_sharing(stream);
  if (is_marked_reached(*file, slot)) return;
  FunctionWork wait([poll = record_poller(std::move(file), slot)]() mutable {
    while (!poll() && !work_abandoned()) {
    }
  });
  launch(runtime_stream(stream),
         {.name = "Waiting for another process", .kind = LaunchKind::kWait, .work = std::move(wait)});
}

bool SharedEvent::query() const { return is_record_reached(*file_, file_->last_slot()); }

void SharedEvent::synchronize() const { wait_interruptibly(record_poller(file_, file_->last_slot())); }

}  // namespace anypu::npu
