#pragma once

#include <functional>
#include <thread>

#include "collectives/layout.h"
#include "collectives/options.h"
#include "collectives/segment.h"

namespace anypu::collectives {

// Repeats this rank's writes to the segment in the segments of other hosts, so that the algorithms, their
// checks and their results are the same wherever the ranks are. One thread listens to each remote rank.
class Mirror {
 public:
  // Writes to be repeated, in order.
  class Update {
   public:
    explicit Update(const Segment& segment) : base_(segment.data()) {}
    void copy(const void* start, size_t bytes);
    void store(const Counter& counter);
    void fail(std::string_view reason);

   private:
    friend Mirror;
    enum class Action : uint64_t { kEnd, kCopy, kStore, kFail };
    struct Record {
      Action action;
      uint64_t offset;
      uint64_t bytes;
    };
    void append(Action action, const void* place, const void* data, size_t bytes);

    const std::byte* base_;
    std::vector<std::byte> records_;
  };

  // Called on the listening threads.
  struct Listener {
    std::function<void()> updated;
    std::function<void(const std::string& reason)> failed;
    std::function<void(int peer)> disconnected;
  };

  Mirror(std::unique_ptr<Network> network, Segment& segment, const SegmentLayout& layout, int ranks,
         std::span<const int> remote_ranks, Listener listener);
  ~Mirror();

  // `peer` applies the update to its host's segment. Thread-safe.
  void send(int peer, Update update);
  void flush(Timeout timeout) { network_->flush(timeout); }

 private:
  void listen(int peer, size_t largest_update);
  void apply(std::span<const std::byte> records);

  std::unique_ptr<Network> network_;
  Segment& segment_;
  Listener listener_;
  std::vector<std::thread> threads_;
};

}  // namespace anypu::collectives
