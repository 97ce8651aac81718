#include "collectives/ring.h"

#include <cstring>

namespace anypu::collectives {

Ring::Ring(Group& group, int from, int to)
    : group_(group),
      from_(from),
      to_(to),
      state_(group.layout().ring_state(from, to)),
      capacity_(group.layout().ring_bytes()) {}

std::span<std::byte> Ring::piece(uint64_t position, size_t wanted) const {
  const size_t offset = position % capacity_;
  // Pieces smaller than the ring let both ends copy at the same time.
  return {group_.layout().ring(from_, to_) + offset, std::min({wanted, capacity_ - offset, capacity_ / 4})};
}

size_t Ring::write(std::span<const std::byte> data) {
  size_t done = 0;
  while (const size_t wanted = std::min(data.size() - done, writable())) {
    const auto target = piece(state_.written.load(), wanted);
    std::memcpy(target.data(), data.data() + done, target.size());
    state_.written.fetch_add(target.size());
    notify(to_, state_.written, target);
    done += target.size();
  }
  return done;
}

size_t Ring::read(std::span<std::byte> data) {
  size_t done = 0;
  while (const size_t wanted = std::min(data.size() - done, readable())) {
    const auto source = piece(state_.read.load(), wanted);
    std::memcpy(data.data() + done, source.data(), source.size());
    state_.read.fetch_add(source.size());
    notify(from_, state_.read, {});
    done += source.size();
  }
  return done;
}

void Ring::notify(int peer, Counter& counter, std::span<const std::byte> written) {
  if (!group_.is_remote(peer)) return group_.layout().rank(peer).mail.ring();
  Mirror::Update update(group_.segment());
  if (!written.empty()) update.copy(written.data(), written.size());
  update.store(counter);
  group_.mirror()->send(peer, std::move(update));
}

}  // namespace anypu::collectives
