#pragma once

#include <memory>

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>

namespace anypu::npu {

// What makes PyTorch's profiler record a thread, so that another can join a profile. PyTorch's own
// enableProfilerInChildThread leaves a callback behind, and later profiles then have each event twice.
class ThreadProfiling {
 public:
  // Takes this thread's.
  ThreadProfiling() = default;

  // Makes it this thread's.
  void install() const {
    at::set_record_function_tls_(callbacks_);
    c10::ThreadLocalDebugInfo::_forceCurrentDebugInfo(state_);
  }

 private:
  at::RecordFunctionTLS callbacks_ = at::get_record_function_tls_();
  std::shared_ptr<c10::ThreadLocalDebugInfo> state_ = c10::ThreadLocalDebugInfo::current();
};

}  // namespace anypu::npu
