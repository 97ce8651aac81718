#pragma once

#include <mutex>

#include "collectives/layout.h"
#include "collectives/mirror.h"
#include "collectives/options.h"
#include "collectives/rendezvous.h"

namespace anypu::collectives {

// One rank's view of its group: where the others are, whether they live, and how to wait for them.
// The first failure on any rank becomes the failure of all, for good. Thread-safe.
class Group {
 public:
  // Blocks until all ranks have joined.
  Group(Store& store, GroupOptions options);
  ~Group();

  int rank() const { return options_.rank; }
  int size() const { return options_.size; }
  const GroupOptions& options() const { return options_; }
  const SegmentLayout& layout() const { return layout_; }
  Segment& segment() const { return *members_.segment; }

  int host_of(int peer) const { return members_.hosts[peer]; }
  bool is_remote(int peer) const { return host_of(peer) != host_of(rank()); }
  // The rank on `host` that applies the collective steps of `peer` there.
  int relay_of(int peer, int host) const;
  // Null if all ranks share one host.
  Mirror* mirror() const { return mirror_.get(); }

  // Once true, all that the peer ever wrote is visible.
  bool is_gone(int peer) const;

  bool has_failed() const { return layout_.group().failed_by.load() != 0; }
  void throw_if_failed() const;
  // Fails the group, unless it has failed already.
  void report(const std::string& reason);
  [[noreturn]] void fail(const std::string& reason);

  // Call once all ranks have taken a step. Until then waits assume that processors are scarce.
  void count_processors();

  // Returns once `ready` holds: spins briefly, then sleeps on `bell`. Calls `check` now and then, which
  // should fail the group if a peer is gone, and must if told that the time is up.
  template <class Ready, class Check>
  void wait(Doorbell& bell, Timeout timeout, const Ready& ready, const Check& check) {
    if (!ready() && !spin(std::cref(ready))) sleep(bell, timeout, std::cref(ready), std::cref(check));
  }

 private:
  void connect_hosts();
  void record_failure(const std::string& reason);
  bool spin(const std::function<bool()>& ready);
  void sleep(Doorbell& bell, Timeout timeout, const std::function<bool()>& ready,
             const std::function<void(bool time_is_up)>& check);

  GroupOptions options_;
  SegmentLayout layout_;
  Membership members_;
  std::mutex failure_mutex_;
  std::vector<std::atomic<bool>> disconnected_;
  // Whether this host has more ranks than processors for them.
  std::atomic<bool> crowded_ = true;
  std::unique_ptr<Mirror> mirror_;
};

}  // namespace anypu::collectives
