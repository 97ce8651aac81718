#include "distributed/stream_work.h"

#include <thread>

#include <c10/core/StreamGuard.h>

#include "base/interrupt.h"
#include "npu/device/allocator.h"

namespace anypu::distributed {

void poll_until(const std::function<bool()>& done) {
  std::chrono::microseconds pause{20};
  wait_interruptibly([&] {
    if (done()) return true;
    std::this_thread::sleep_for(pause);
    pause = std::min<std::chrono::microseconds>(pause * 2, std::chrono::milliseconds(5));
    return false;
  });
}

void launch_job(const runtime::Stream& stream, const Job& job, npu::Work&& work,
                std::shared_ptr<npu::ReplayHook> replay, const char* unreplayable) {
  const npu::Accesses accesses = job.accesses();
  for (const Job::Use& use : job.uses)
    npu::device_allocator().recordStream(use.tensor.storage().data_ptr(), npu::torch_stream(stream));
  npu::launch(stream, {.name = job.name,
                       .kind = npu::LaunchKind::kCollective,
                       .accesses = accesses,
                       .work = std::move(work),
                       .unreplayable = unreplayable,
                       .replay = std::move(replay),
                       .minds_values = true});
}

StreamWork::StreamWork(const CommunicatorPtr& communicator, Job& job, const runtime::Stream& stream)
    : Work(communicator->group().rank(), job.type),
      stream_(stream),
      communicator_(communicator),
      results_(std::move(job.results)) {}

void StreamWork::end_here(bool with_future) {
  end_.record(stream_);
  if (with_future) make_stream_future();
}

bool StreamWork::isSuccess() const {
  const CommunicatorPtr communicator = communicator_.lock();
  return !communicator || !communicator->group().has_failed();
}

void StreamWork::synchronize() {
  ensure_end();
  end_.block(runtime::current_stream(stream_.device()));
  forget_waited_work(*this);
}

bool StreamWork::wait(std::chrono::milliseconds timeout) {
  synchronize();
  if (timeout > kNoTimeout) {
    const auto start = std::chrono::steady_clock::now();
    poll_until([&] { return end_.query() || std::chrono::steady_clock::now() - start > timeout; });
    TORCH_CHECK_WITH(DistBackendError, end_.query(), "wait() timed out after ",
                     collectives::format_seconds(timeout),
                     error_line(ErrorModule::kDist, ErrorCode::kTimeout));
  }
  if (timeout > kNoTimeout || opType_ == c10d::OpType::BARRIER) end_.synchronize();
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> StreamWork::getFuture() {
  ensure_end();
  const std::lock_guard lock(mutex_);
  if (!future_) make_stream_future();
  return future_;
}

void StreamWork::make_stream_future() {
  const c10::StreamGuard guard(npu::torch_stream(stream_));
  future_ = make_future({npu::npu_device(stream_.device())});
  future_->markCompleted(results_);
}

}  // namespace anypu::distributed
