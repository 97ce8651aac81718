#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

namespace anypu::distributed {

// The device memory that a group's communicators would take on a card. Only a dry run counts it. Thread-safe.
// See Note [A card's links].
class CardBuffers {
 public:
  // A second call for the same communicator does nothing.
  void open_group(int device, std::optional<int64_t> megabytes);
  void open_pair(int device, int peer);
  void release();

 private:
  void open(int device, std::optional<int> peer, int64_t megabytes);

  std::mutex mutex_;
  // By device and peer.
  std::map<std::pair<int, std::optional<int>>, int64_t> bytes_;
};

}  // namespace anypu::distributed
