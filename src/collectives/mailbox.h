#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <thread>

#include "collectives/group.h"

namespace anypu::collectives {

// One send or receive. Its memory is in use until is_done(), or until Mailbox::wait() has thrown.
class Transfer {
 public:
  static constexpr int kAnySource = -1;

  // `owner` is kept for as long as the transfer is.
  Transfer(Block block, DataType type, int peer, int tag, std::shared_ptr<void> owner = nullptr)
      : envelope_{block.count, tag, type},
        data_(static_cast<std::byte*>(block.data), block.count * size_of(type)),
        peer_(peer),
        owner_(std::move(owner)) {}

  // Another message between the same memory and peer. This one must never have been started.
  std::shared_ptr<Transfer> repeated() const {
    return std::make_shared<Transfer>(Block{data_.data(), envelope_.count}, envelope_.type, peer(),
                                      envelope_.tag, owner_);
  }

  bool is_done() const { return done_.load(); }
  // For a receive from any source, the sender once it is done.
  int peer() const { return peer_.load(); }
  // A number that travels with the message and means nothing here. It is set before the start.
  void set_note(uint16_t note) { envelope_.note = note; }
  uint16_t note() const { return envelope_.note; }
  // For a receive that is done.
  uint16_t senders_note() const { return senders_note_; }
  // Another such number.
  void set_mark(uint8_t mark) { envelope_.mark = mark; }
  uint8_t senders_mark() const { return senders_mark_; }

 private:
  friend class Mailbox;
  struct Envelope {
    uint64_t count;
    int32_t tag;
    DataType type;
    uint8_t mark = 0;
    uint16_t note = 0;
  };

  Envelope envelope_;
  std::span<std::byte> data_;
  std::atomic<int> peer_;
  std::shared_ptr<void> owner_;
  uint16_t senders_note_ = 0;
  uint8_t senders_mark_ = 0;
  bool is_send_ = false;
  bool announced_ = false;
  size_t sent_ = 0;
  std::atomic<bool> done_ = false;
};

// Point-to-point messages. Those with the same sender and tag arrive in order. Transfers move while a
// caller waits, and on a thread of the mailbox while none does. Thread-safe.
class Mailbox {
 public:
  using Handle = std::shared_ptr<Transfer>;

  explicit Mailbox(Group& group) : group_(group), peers_(group.size()) {}
  ~Mailbox();

  // Neither blocks.
  void send(const Handle& transfer);
  void receive(const Handle& transfer);
  void wait(const Transfer& transfer, Timeout timeout);
  // Whether wait() would return or throw at once.
  bool test(const Transfer& transfer);
  // Once the group has failed, no transfer touches its memory after this returns.
  void finish_copying() { const std::lock_guard lock(mutex_); }

 private:
  // A message whose envelope has been read. Without a matching receive its data goes to `stash`.
  struct Arrival {
    Transfer::Envelope envelope;
    Handle receiver;
    std::vector<std::byte> stash;
    std::span<std::byte> unread;
  };
  struct Peer {
    bool has_ring = false;
    std::deque<Handle> sends;
    std::list<Arrival> arrivals;  // Only the last can be incomplete.
  };

  void start(const Handle& transfer);
  void progress();
  void push(int peer);
  void pull(int peer);
  void match(int peer, Arrival& arrival, const Handle& receiver);
  void finish(const Handle& transfer);
  void check_peer(const Transfer& transfer, std::optional<Timeout> expired);
  void work_in_background();

  Group& group_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::list<Handle> unmatched_;
  std::list<Handle> unfinished_;
  std::list<Handle> finished_;
  std::condition_variable has_work_;
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace anypu::collectives
