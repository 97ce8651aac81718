#pragma once

#include <memory>

#include "runtime/streams/stream.h"

namespace anypu::npu {

// A flag that one stream sets, and another waits for and clears. Unlike an event it may be waited for before
// it is recorded, and in a capture both calls become part of the graph. Thread-safe.
class ExternalEvent {
 public:
  ExternalEvent();
  void record(const runtime::Stream& stream);
  void wait(const runtime::Stream& stream);

 private:
  class Flag;
  std::shared_ptr<Flag> flag_;
};

}  // namespace anypu::npu
