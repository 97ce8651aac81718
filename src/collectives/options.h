#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collectives/types.h"

namespace anypu::collectives {

// Where the ranks of a new group find each other. It holds no keys of an earlier group.
class Store {
 public:
  virtual ~Store() = default;
  virtual void set(const std::string& key, const std::string& value) = 0;
  // Does not wait for the key.
  virtual std::optional<std::string> find(const std::string& key) = 0;
};

// Ordered messages between ranks that share no memory. Thread-safe.
class Network {
 public:
  virtual ~Network() = default;
  // Does not block. A message to a peer that is gone is dropped.
  virtual void send(int peer, std::vector<std::byte> message) = 0;
  // Blocks until what was sent no longer depends on this process, or the timeout has passed.
  virtual void flush(Timeout timeout) = 0;
  // Blocks until a message is at the start of `buffer`. False once the peer is gone or after close().
  virtual bool receive(int peer, std::span<std::byte> buffer) = 0;
  virtual void close() = 0;
};

struct GroupOptions {
  int rank = 0;
  int size = 1;
  // How long a rank waits for a peer that lives but makes no progress.
  Timeout timeout = std::chrono::minutes(30);
  // The numbers by which errors call the ranks. Their places in the group if empty.
  std::vector<int64_t> global_ranks;
  // Called by every rank if some ranks cannot attach the same segment.
  std::function<std::unique_ptr<Network>()> connect_network;
  // The most that a rank publishes in one step, and the size of each point-to-point ring.
  size_t buffer_bytes = size_t{256} << 10;
  // How many threads of each rank are busy while one waits. Decides whether waiting may keep a processor.
  int threads_per_rank = 1;

  // "rank 3", or "ranks 1, 2 and 5".
  std::string name_ranks(std::span<const int> ranks) const;
  std::string name_rank(int peer) const { return name_ranks({&peer, 1}); }
};

// "1.5 s"
std::string format_seconds(Timeout timeout);

}  // namespace anypu::collectives
