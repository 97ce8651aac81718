#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <c10/util/intrusive_ptr.h>

#include "portable/device/host.h"

namespace c10d {
class Store;
}

namespace anypu::portable {

// One main_process_first block. The waiting goes through the group's store, because a collective
// would time out while the main rank is still at work.
class MainFirst {
 public:
  // Returns when this rank may run the body.
  explicit MainFirst(bool local_only);
  ~MainFirst();
  MainFirst(const MainFirst&) = delete;
  MainFirst& operator=(const MainFirst&) = delete;

  // Call once after the body, with its error if it failed. Throws only if it did not.
  void leave(const std::optional<std::string>& error);

  static bool is_active();

 private:
  using Clock = std::chrono::steady_clock;

  struct Main {
    int rank;
    ProcessId process;
    int64_t beats = 0;
    Clock::time_point last_beat = Clock::now();
  };

  void meet(bool local_only);
  void start_heartbeat();
  bool is_alive(Main& main);
  // Empty while it is at work.
  std::optional<std::string> outcome_of(Main& main);
  void wait_for_mains();
  void sign_off() noexcept;
  std::string key(const char* name, int rank = 0) const;

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_ = 0;
  int size_ = 1;
  int64_t block_id_ = 0;
  int64_t scope_ = 0;
  std::vector<Main> mains_;
  bool is_main_ = false;
  bool outermost_ = false;
  std::jthread heartbeat_;
};

}  // namespace anypu::portable
