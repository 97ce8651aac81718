#include "collectives/mailbox.h"

#include <cstring>

#include "base/interrupt.h"
#include "collectives/diagnosis.h"
#include "collectives/ring.h"

namespace anypu::collectives {

Mailbox::~Mailbox() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  has_work_.notify_one();
  group_.layout().rank(group_.rank()).mail.ring();
  if (thread_.joinable()) thread_.join();
}

void Mailbox::send(const Handle& transfer) {
  transfer->is_send_ = true;
  start(transfer);
}

void Mailbox::receive(const Handle& transfer) { start(transfer); }

void Mailbox::start(const Handle& transfer) {
  const int peer = transfer->peer();
  if (peer >= group_.size() || peer < (transfer->is_send_ ? 0 : Transfer::kAnySource)) {
    throw std::invalid_argument("peer " + std::to_string(peer) + " is not in a group of " +
                                std::to_string(group_.size()));
  }
  group_.throw_if_failed();
  // Owners are released by callers and without the lock, since that may need an interpreter's lock.
  std::list<Handle> released;
  {
    const std::lock_guard lock(mutex_);
    released.swap(finished_);
    if (transfer->is_send_ && !peers_[peer].has_ring) {
      group_.segment().reserve(group_.layout().ring(group_.rank(), peer), group_.layout().ring_bytes());
      peers_[peer].has_ring = true;
    }
    unfinished_.push_back(transfer);
    if (transfer->is_send_) {
      peers_[peer].sends.push_back(transfer);
    } else {
      unmatched_.push_back(transfer);
    }
    if (!thread_.joinable()) thread_ = std::thread(&Mailbox::work_in_background, this);
  }
  progress();
  if (!transfer->is_done()) has_work_.notify_one();
}

void Mailbox::wait(const Transfer& transfer, Timeout timeout) {
  const auto release_finished = [this] {
    std::list<Handle> released;
    const std::lock_guard lock(mutex_);
    released.swap(finished_);
  };
  try {
    group_.wait(
        group_.layout().rank(group_.rank()).mail, timeout,
        [&] {
          if (!transfer.is_done()) progress();
          return transfer.is_done();
        },
        [&](bool time_is_up) { check_peer(transfer, time_is_up ? std::optional(timeout) : std::nullopt); });
  } catch (...) {
    // Taking the lock also waits for the last copy that started before the failure.
    release_finished();
    throw;
  }
  release_finished();
  if (group_.mirror() != nullptr) group_.mirror()->flush(timeout);
}

bool Mailbox::test(const Transfer& transfer) {
  if (!transfer.is_done()) check_peer(transfer, std::nullopt);
  return transfer.is_done() || group_.has_failed();
}

void Mailbox::progress() {
  const std::lock_guard lock(mutex_);
  for (int peer = 0; peer < group_.size() && !group_.has_failed(); ++peer) {
    push(peer);
    pull(peer);
  }
}

void Mailbox::push(int peer) {
  Ring ring(group_, group_.rank(), peer);
  for (auto& sends = peers_[peer].sends; !sends.empty(); sends.pop_front()) {
    Transfer& send = *sends.front();
    if (!send.announced_) {
      if (ring.writable() < sizeof(send.envelope_)) return;
      ring.write(std::as_bytes(std::span(&send.envelope_, 1)));
      send.announced_ = true;
    }
    send.sent_ += ring.write(send.data_.subspan(send.sent_));
    if (send.sent_ < send.data_.size()) return;
    finish(sends.front());
  }
}

void Mailbox::pull(int peer) {
  Ring ring(group_, peer, group_.rank());
  auto& arrivals = peers_[peer].arrivals;
  const auto listens = [&](const Handle& receiver) {
    return receiver->peer() == peer || receiver->peer() == Transfer::kAnySource;
  };
  for (auto arrival = arrivals.begin();;) {
    const bool is_new = arrival == arrivals.end();
    if (is_new) {
      if (ring.readable() < sizeof(Transfer::Envelope) || std::ranges::none_of(unmatched_, listens)) return;
      arrival = arrivals.emplace(arrival);
      ring.read(std::as_writable_bytes(std::span(&arrival->envelope, 1)));
    }
    if (!arrival->receiver) {
      const auto receiver = std::ranges::find_if(unmatched_, [&](const Handle& candidate) {
        return listens(candidate) && candidate->envelope_.tag == arrival->envelope.tag;
      });
      if (receiver != unmatched_.end()) {
        match(peer, *arrival, *receiver);
        unmatched_.erase(receiver);
        if (group_.has_failed()) return;
      }
    }
    if (is_new && arrival->receiver) {
      arrival->unread = arrival->receiver->data_;
    } else if (is_new) {
      arrival->stash.resize(arrival->envelope.count * size_of(arrival->envelope.type));
      arrival->unread = arrival->stash;
    }
    arrival->unread = arrival->unread.subspan(ring.read(arrival->unread));
    if (!arrival->unread.empty()) return;
    if (arrival->receiver) {
      std::ranges::copy(arrival->stash, arrival->receiver->data_.begin());
      finish(arrival->receiver);
      arrival = arrivals.erase(arrival);
    } else {
      ++arrival;
    }
  }
}

void Mailbox::match(int peer, Arrival& arrival, const Handle& receiver) {
  const Transfer::Envelope &sent = arrival.envelope, &expected = receiver->envelope_;
  if (sent.count != expected.count || sent.type != expected.type) {
    const auto describe = [](const Transfer::Envelope& envelope) {
      return std::to_string(envelope.count) + " elements of " + std::string(name_of(envelope.type));
    };
    group_.report("ranks disagree on a message: " + group_.options().name_rank(peer) + " sends " +
                  describe(sent) + "; " + group_.options().name_rank(group_.rank()) + " expects " +
                  describe(expected));
  }
  receiver->senders_note_ = sent.note;
  receiver->senders_mark_ = sent.mark;
  receiver->peer_ = peer;
  arrival.receiver = receiver;
}

void Mailbox::finish(const Handle& transfer) {
  finished_.splice(finished_.end(), unfinished_, std::ranges::find(unfinished_, transfer));
  transfer->done_ = true;
  group_.layout().rank(group_.rank()).mail.ring();
}

void Mailbox::check_peer(const Transfer& transfer, std::optional<Timeout> expired) {
  const int only = transfer.peer();
  std::vector<int> peers;
  for (int peer = 0; peer < group_.size(); ++peer) {
    if (only == Transfer::kAnySource ? peer != group_.rank() : peer == only) peers.push_back(peer);
  }
  const bool gone = std::ranges::all_of(peers, [&](int peer) { return group_.is_gone(peer); });
  if (!gone && !expired) return;
  // What a peer wrote before it left still counts.
  progress();
  if (transfer.is_done()) return;
  const std::string what =
      (transfer.is_send_ ? "a send by " : "a receive by ") + group_.options().name_rank(group_.rank());
  group_.report(gone ? explain_absence(group_, what, peers) : explain_timeout(group_, what, *expired, peers));
}

void Mailbox::work_in_background() {
  Doorbell& bell = group_.layout().rank(group_.rank()).mail;
  const auto is_idle = [this] {
    progress();
    const std::lock_guard lock(mutex_);
    return closing_ || unfinished_.empty();
  };
  try {
    while (!group_.has_failed()) {
      {
        std::unique_lock lock(mutex_);
        has_work_.wait(lock, [this] { return closing_ || !unfinished_.empty(); });
        if (closing_) return;
      }
      bell.sleep(is_idle, kInterruptPeriod);
    }
  } catch (const std::exception& error) {
    group_.report(group_.options().name_rank(group_.rank()) + " cannot receive a message: " + error.what());
  }
}

}  // namespace anypu::collectives
