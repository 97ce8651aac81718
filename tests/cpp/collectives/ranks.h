#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "collectives/communicator.h"

// Ranks as threads, on one host or on several.
namespace anypu::collectives::testing {

// What the ranks of one test share.
struct World {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::string, std::string> keys;
  std::map<std::pair<int, int>, std::deque<std::vector<std::byte>>> messages;
  std::map<int, bool> closed;
};

// Garbles the socket names of ranks on other hosts, which is how they look from another machine.
class HostStore : public Store {
 public:
  HostStore(World& world, int rank, int hosts) : world_(world), rank_(rank), hosts_(hosts) {}

  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(world_.mutex);
    world_.keys[key] = value;
  }

  std::optional<std::string> find(const std::string& key) override {
    const std::lock_guard lock(world_.mutex);
    if (!world_.keys.contains(key)) return std::nullopt;
    const bool remote = key.starts_with("address/") && std::stoi(key.substr(8)) % hosts_ != rank_ % hosts_;
    return (remote ? "elsewhere-" : "") + world_.keys[key];
  }

 private:
  World& world_;
  int rank_;
  int hosts_;
};

class QueueNetwork : public Network {
 public:
  QueueNetwork(World& world, int rank) : world_(world), rank_(rank) {}

  void send(int peer, std::vector<std::byte> message) override {
    const std::lock_guard lock(world_.mutex);
    world_.messages[{rank_, peer}].push_back(std::move(message));
    world_.changed.notify_all();
  }

  void flush(Timeout /*timeout*/) override {}

  bool receive(int peer, std::span<std::byte> buffer) override {
    std::unique_lock lock(world_.mutex);
    auto& queue = world_.messages[{peer, rank_}];
    world_.changed.wait(lock, [&] { return !queue.empty() || world_.closed[peer] || world_.closed[rank_]; });
    if (queue.empty()) return false;
    if (queue.front().size() > buffer.size()) throw std::length_error("the message does not fit");
    std::ranges::copy(queue.front(), buffer.begin());
    queue.pop_front();
    return true;
  }

  void close() override {
    const std::lock_guard lock(world_.mutex);
    world_.closed[rank_] = true;
    world_.changed.notify_all();
  }

 private:
  World& world_;
  int rank_;
};

struct Job {
  int size = 2;
  int hosts = 1;
  // Small, so that a few hundred elements take several steps.
  size_t buffer_bytes = 1024;
  Timeout timeout = std::chrono::seconds(60);

  // Returns each rank's error message, empty if it had none.
  std::vector<std::string> run(const std::function<void(Communicator&, int rank)>& body) const {
    World world;
    std::vector<std::string> errors(size);
    std::vector<std::thread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      threads.emplace_back([&, rank] {
        try {
          HostStore store(world, rank, hosts);
          const auto connect = [&] { return std::make_unique<QueueNetwork>(world, rank); };
          Communicator communicator(store, {rank, size, timeout, {}, connect, buffer_bytes});
          body(communicator, rank);
        } catch (const std::exception& error) {
          errors[rank] = error.what();
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    return errors;
  }
};

template <class T>
Block block_of(std::vector<T>& values) {
  return {values.data(), values.size()};
}

template <class T>
std::vector<Block> blocks_of(std::vector<std::vector<T>>& lists) {
  std::vector<Block> blocks;
  blocks.reserve(lists.size());
  for (auto& values : lists) blocks.push_back(block_of(values));
  return blocks;
}

}  // namespace anypu::collectives::testing
