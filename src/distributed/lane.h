#pragma once

#include <mutex>
#include <optional>

#include "npu/launch/launch.h"

namespace anypu::distributed {

// Keeps some of a group's calls in the order in which they were made, whichever streams they are on, and
// also when a graph replays them. Thread-safe.
class CallOrder final : public npu::ReplayHook {
 public:
  // Makes the stream wait for the previous call.
  void before(const runtime::Stream& stream) override;
  // The call ends at this point of the stream.
  void after(const runtime::Stream& stream) override;

  // Null before the first call outside a capture.
  std::shared_ptr<const runtime::Event> latest_end() const;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const runtime::Event> latest_end_;
  // Captured calls run nothing yet, so they are ordered only among themselves.
  std::optional<runtime::Event> captured_end_;
  uint64_t capture_ = 0;
};

// A stream that only one group uses. One from the device's pool might be the program's too, or another
// lane's, and would make them wait for each other.
class Lane {
 public:
  explicit Lane(int device) : stream(npu::runtime_device(device).borrow_stream()) {}
  ~Lane();
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  const runtime::Stream& stream;
  // For a lane of transfers, the order in which they start.
  CallOrder starts;
};

}  // namespace anypu::distributed
