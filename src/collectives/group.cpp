#include "collectives/group.h"

#include "base/interrupt.h"

namespace anypu::collectives {
namespace {

// A waiter keeps its processor for kBusyTime, offers it to others until kSpinTime, and then sleeps.
constexpr std::chrono::microseconds kBusyTime{20};
constexpr std::chrono::microseconds kSpinTime{200};

void relax_processor() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

GroupOptions validated(GroupOptions options) {
  if (options.rank < 0 || options.rank >= options.size) {
    throw std::invalid_argument("a group of " + std::to_string(options.size) + " has no rank " +
                                std::to_string(options.rank));
  }
  return options;
}

}  // namespace

Group::Group(Store& store, GroupOptions options)
    : options_(validated(std::move(options))),
      layout_(options_.size, options_.buffer_bytes),
      members_(rendezvous(store, options_, layout_)),
      disconnected_(options_.size) {
  layout_.place_at(segment().data());
  sched_getaffinity(0, sizeof(cpu_set_t), &layout_.rank(rank()).cpus);
  try {
    connect_hosts();
  } catch (const std::exception& error) {
    fail(options_.name_rank(rank()) + " failed at set-up: " + error.what());
  }
}

Group::~Group() {
  if (mirror_) mirror_->flush(std::chrono::seconds(1));
  mirror_.reset();
  layout_.rank(rank()).left.store(true);
}

void Group::connect_hosts() {
  std::vector<int> remote;
  for (int peer = 0; peer < size(); ++peer) {
    if (is_remote(peer)) remote.push_back(peer);
  }
  if (remote.empty()) return;
  if (!options_.connect_network) {
    throw GroupError("it shares no memory with " + options_.name_ranks(remote) +
                     ", and was given no network back end to reach other hosts");
  }
  for (const int peer : remote) segment().reserve(layout_.ring(peer, rank()), layout_.ring_bytes());
  Mirror::Listener listener{
      .updated =
          [this] {
            layout_.group().steps.ring();
            layout_.rank(rank()).mail.ring();
          },
      .failed = [this](const std::string& reason) { record_failure(reason); },
      .disconnected =
          [this](int peer) {
            if (relay_of(peer, host_of(rank())) == rank()) layout_.rank(peer).left.store(true);
            disconnected_[peer].store(true);
          },
  };
  mirror_ = std::make_unique<Mirror>(options_.connect_network(), segment(), layout_, size(), remote,
                                     std::move(listener));
}

int Group::relay_of(int peer, int host) const {
  auto skip = peer % std::ranges::count(members_.hosts, host);
  int relay = host;
  while (host_of(relay) != host || skip-- > 0) ++relay;
  return relay;
}

bool Group::is_gone(int peer) const {
  const bool left = layout_.rank(peer).left.load();
  if (!is_remote(peer)) return left || !segment().is_claimed(peer);
  // Its messages come to this rank, and its steps to the relay.
  return disconnected_[peer].load() && (left || is_gone(relay_of(peer, host_of(rank()))));
}

void Group::throw_if_failed() const {
  if (const int author = layout_.group().failed_by.load()) throw GroupError(layout_.rank(author - 1).failure);
}

void Group::record_failure(const std::string& reason) {
  const std::lock_guard lock(failure_mutex_);
  if (has_failed()) return;
  auto& text = layout_.rank(rank()).failure;
  reason.copy(text, sizeof(text) - 1);
  int nobody = 0;
  layout_.group().failed_by.compare_exchange_strong(nobody, rank() + 1);
  layout_.group().steps.ring();
  for (int peer = 0; peer < size(); ++peer) layout_.rank(peer).mail.ring();
}

void Group::report(const std::string& reason) {
  if (has_failed()) return;
  // Other hosts are told first, before the ranks of this one can leave and be blamed.
  for (int peer = 0; mirror_ && peer < size(); ++peer) {
    if (!is_remote(peer)) continue;
    Mirror::Update update(segment());
    update.fail(std::string_view(reason).substr(0, sizeof(RankState::failure)));
    mirror_->send(peer, std::move(update));
  }
  if (mirror_) mirror_->flush(std::chrono::milliseconds(500));
  record_failure(reason);
}

void Group::fail(const std::string& reason) {
  report(reason);
  throw GroupError(layout_.rank(layout_.group().failed_by.load() - 1).failure);
}

void Group::count_processors() {
  cpu_set_t usable{};
  int ranks = 0;
  for (int peer = 0; peer < size(); ++peer) {
    if (is_remote(peer)) continue;
    CPU_OR(&usable, &usable, &layout_.rank(peer).cpus);
    ++ranks;
  }
  crowded_.store(mirror_ || ranks * options_.threads_per_rank > CPU_COUNT(&usable),
                 std::memory_order_relaxed);
}

bool Group::spin(const std::function<bool()>& ready) {
  const bool crowded = crowded_.load(std::memory_order_relaxed);
  const auto start = std::chrono::steady_clock::now();
  for (std::chrono::nanoseconds spent{0}; spent < kSpinTime;
       spent = std::chrono::steady_clock::now() - start) {
    if (crowded || spent > kBusyTime) {
      sched_yield();
      if (ready()) return true;
      continue;
    }
    for (int i = 0; i < 32; ++i) {
      relax_processor();
      if (ready()) return true;
    }
  }
  return false;
}

void Group::sleep(Doorbell& bell, Timeout timeout, const std::function<bool()>& ready,
                  const std::function<void(bool)>& check) {
  const auto start = std::chrono::steady_clock::now();
  const auto over = [&] { return ready() || has_failed(); };
  // Most sleeps are short, and need not look for dead peers or for Ctrl-C.
  if (bell.sleep(over, kInterruptPeriod) && ready()) return;
  try {
    wait_interruptibly([&] {
      if (!bell.sleep(over, kInterruptPeriod)) {
        check(std::chrono::duration_cast<Timeout>(std::chrono::steady_clock::now() - start) >= timeout);
      }
      if (ready()) return true;
      if (work_abandoned()) report(options_.name_rank(rank()) + " exited while it waited for its peers");
      throw_if_failed();
      return false;
    });
  } catch (...) {
    report(options_.name_rank(rank()) + " was interrupted while it waited for its peers");
    throw;
  }
}

}  // namespace anypu::collectives
