#include "collectives/rendezvous.h"

#include <random>
#include <sstream>
#include <thread>

#include "base/interrupt.h"
#include "collectives/local_socket.h"

namespace anypu::collectives {
namespace {

// Each rank listens on a socket, announces it, and connects to those of all the others. The lowest rank
// that it reaches hands it the segment, and the other connections show who dies meanwhile.
class Rendezvous {
 public:
  Rendezvous(Store& store, const GroupOptions& options, const SegmentLayout& layout)
      : store_(store), options_(options), layout_(layout), peers_(options.size) {}

  Membership run() {
    try {
      announce();
      poll_until([&] { return meet_peers(); });
      poll_until([&] { return attach(); });
      store_.set(key("host", options_.rank), std::to_string(peers_[options_.rank].host));
      poll_until([&] { return learn_hosts(); });
    } catch (const GroupError& error) {
      give_up(error.what());
    } catch (const std::system_error& error) {
      give_up(options_.name_rank(options_.rank) + " failed at set-up: " + error.what());
    } catch (const std::exception&) {
      // The store itself fails when the rank that serves it dies.
      std::this_thread::sleep_for(kInterruptPeriod);
      if (const auto dead = select([](const Peer& peer) { return peer.hung_up(); }); !dead.empty()) {
        throw GroupError(options_.name_ranks(dead) + " exited during set-up");
      }
      throw;
    }
    Membership membership{segment_, {}};
    for (const Peer& peer : peers_) membership.hosts.push_back(peer.host);
    return membership;
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Peer {
    bool announced = false;
    Descriptor connection;
    // Since when it has seemed to be on this host without answering.
    std::optional<Clock::time_point> silent_since;
    int host = -1;

    bool hung_up() const { return connection && local_socket::has_hung_up(connection); }
  };

  static std::string key(const char* topic, int rank) { return topic + ("/" + std::to_string(rank)); }
  static std::string silence_key(int from, int to) { return key("silent", from) + key("", to); }

  std::string format() const {
    return "v" + std::to_string(kFormatVersion) + ",ranks=" + std::to_string(options_.size) +
           ",buffer=" + std::to_string(options_.buffer_bytes);
  }

  template <class Predicate>
  std::vector<int> select(Predicate predicate) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < options_.size; ++rank) {
      if (predicate(peers_[rank])) ranks.push_back(rank);
    }
    return ranks;
  }

  void announce() {
    std::random_device random;
    std::string name = "anypu";
    for (int i = 0; i < 4; ++i) name += "-" + std::to_string(random());
    listener_ = local_socket::listen(name);
    store_.set(key("address", options_.rank), name + " " + namespace_id_ + " " + format());
    peers_[options_.rank].announced = true;
  }

  bool meet_peers() {
    for (const int rank : select([](const Peer& peer) { return !peer.announced; })) {
      const auto address = store_.find(key("address", rank));
      if (!address) continue;
      std::string name, namespace_id, its_format;
      std::istringstream(*address) >> name >> namespace_id >> its_format;
      if (its_format != format()) {
        throw GroupError(options_.name_rank(rank) + " sets the group up as " + its_format + ", but " +
                         options_.name_rank(options_.rank) + " as " + format());
      }
      Peer& peer = peers_[rank];
      peer.announced = true;
      peer.connection = local_socket::connect(name);
      if (!peer.connection && namespace_id == namespace_id_) {
        // It is dead, or on a clone of this machine. In that case it will say the same of this rank.
        peer.silent_since = Clock::now();
        store_.set(silence_key(options_.rank, rank), "1");
      }
    }
    return std::ranges::all_of(peers_, &Peer::announced);
  }

  bool attach() {
    int host = 0;
    while (host != options_.rank && !peers_[host].connection) ++host;
    Descriptor file = host == options_.rank ? Segment::create(layout_.total_bytes())
                                            : local_socket::receive_file(peers_[host].connection);
    if (!file) return false;
    segment_ = Segment::attach(std::move(file), layout_.total_bytes());
    if (host == options_.rank) segment_->reserve(segment_->data(), layout_.bytes_before_rings());
    segment_->claim(options_.rank);
    peers_[options_.rank].host = host;
    return true;
  }

  bool learn_hosts() {
    while (peers_[options_.rank].host == options_.rank) {
      Descriptor guest = local_socket::accept(listener_);
      if (!guest) break;
      local_socket::send_file(guest, segment_->descriptor());
      guests_.push_back(std::move(guest));
    }
    for (const int rank : select([](const Peer& peer) { return peer.host < 0; })) {
      if (const auto host = store_.find(key("host", rank))) peers_[rank].host = std::stoi(*host);
    }
    return std::ranges::all_of(peers_, [](const Peer& peer) { return peer.host >= 0; });
  }

  std::vector<int> find_dead() {
    for (const int rank : select([](const Peer& peer) { return peer.silent_since.has_value(); })) {
      if (store_.find(silence_key(rank, options_.rank))) peers_[rank].silent_since.reset();
    }
    return select([](const Peer& peer) {
      return peer.hung_up() ||
             (peer.silent_since && Clock::now() - *peer.silent_since > std::chrono::seconds(1));
    });
  }

  void poll_until(const std::function<bool()>& done) {
    std::chrono::microseconds pause{100};
    wait_interruptibly([&] {
      // Looked for first: a peer also hangs up once all have attached, or after it has given its reason.
      const std::vector<int> dead = find_dead();
      if (done()) return true;
      if (const auto reason = store_.find("failure")) throw GroupError(*reason);
      if (!dead.empty()) throw GroupError(options_.name_ranks(dead) + " exited during set-up");
      if (std::chrono::duration_cast<Timeout>(Clock::now() - start_) > options_.timeout) throw_late();
      std::this_thread::sleep_for(pause);
      pause = std::min<std::chrono::microseconds>(pause * 5 / 4, kInterruptPeriod);
      return false;
    });
  }

  [[noreturn]] void throw_late() const {
    std::vector<int> late = select([](const Peer& peer) { return !peer.announced; });
    if (late.empty()) late = select([](const Peer& peer) { return peer.host < 0; });
    if (!segment_ && late.size() == peers_.size()) {
      // Everyone came, but the host's lowest rank has not handed the segment over.
      late = {select([](const Peer& peer) { return static_cast<bool>(peer.connection); }).front()};
    }
    throw GroupError("set-up timed out after " + format_seconds(options_.timeout) + " waiting for " +
                     options_.name_ranks(late));
  }

  [[noreturn]] void give_up(const std::string& reason) {
    try {
      store_.set("failure", reason);
    } catch (const std::exception& error) {
      throw GroupError(reason + " (and the store is unreachable: " + error.what() + ")");
    }
    throw GroupError(reason);
  }

  Store& store_;
  const GroupOptions& options_;
  const SegmentLayout& layout_;
  const Clock::time_point start_ = Clock::now();
  const std::string namespace_id_ = local_socket::namespace_id();
  std::vector<Peer> peers_;
  Descriptor listener_;
  std::vector<Descriptor> guests_;
  std::shared_ptr<Segment> segment_;
};

}  // namespace

Membership rendezvous(Store& store, const GroupOptions& options, const SegmentLayout& layout) {
  return Rendezvous(store, options, layout).run();
}

}  // namespace anypu::collectives
