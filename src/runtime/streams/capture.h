#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/memory/block_pool.h"

namespace anypu::runtime {

// A graph's recording. It begins on one stream, and spreads to every stream that waits for an event of it.
// Launches on those streams go to the recording and run nothing. Thread-safe.
class Capture : public std::enable_shared_from_this<Capture> {
 public:
  explicit Capture(PoolId pool) : pool_(pool) {}
  virtual ~Capture() { end(); }

  // Throws if the stream is in another capture.
  void join(const Stream& stream);
  void end();
  bool active() const { return active_; }
  // Where allocations on the captured streams come from.
  PoolId pool() const { return pool_; }

 private:
  const PoolId pool_;
  std::atomic<bool> active_{true};
  std::mutex mutex_;
  std::vector<const Stream*> streams_;
};

// Throws the error for a wait by the host that a capture makes impossible.
[[noreturn]] void refuse_during_capture(const char* what);

}  // namespace anypu::runtime
