#include "collectives/mirror.h"

#include <cstring>

namespace anypu::collectives {

void Mirror::Update::append(Action action, const void* place, const void* data, size_t bytes) {
  const Record record{action, static_cast<uint64_t>(static_cast<const std::byte*>(place) - base_), bytes};
  const auto head = std::as_bytes(std::span(&record, 1));
  records_.insert(records_.end(), head.begin(), head.end());
  const auto* body = static_cast<const std::byte*>(data);
  records_.insert(records_.end(), body, body + bytes);
}

void Mirror::Update::copy(const void* start, size_t bytes) { append(Action::kCopy, start, start, bytes); }

void Mirror::Update::store(const Counter& counter) {
  const uint64_t value = counter.load();
  append(Action::kStore, &counter, &value, sizeof(value));
}

void Mirror::Update::fail(std::string_view reason) {
  append(Action::kFail, base_, reason.data(), reason.size());
}

Mirror::Mirror(std::unique_ptr<Network> network, Segment& segment, const SegmentLayout& layout, int ranks,
               std::span<const int> remote_ranks, Listener listener)
    : network_(std::move(network)), segment_(segment), listener_(std::move(listener)) {
  const size_t largest_update = layout.payload_offset() + layout.payload_bytes() + sizeof(RankState) +
                                (ranks + 8) * sizeof(Update::Record);
  for (const int peer : remote_ranks) threads_.emplace_back(&Mirror::listen, this, peer, largest_update);
}

Mirror::~Mirror() {
  network_->close();
  for (std::thread& thread : threads_) thread.join();
}

void Mirror::send(int peer, Update update) {
  update.append(Update::Action::kEnd, update.base_, nullptr, 0);
  network_->send(peer, std::move(update.records_));
}

void Mirror::listen(int peer, size_t largest_update) {
  std::vector<std::byte> buffer(largest_update);
  while (network_->receive(peer, buffer)) {
    apply(buffer);
    listener_.updated();
  }
  listener_.disconnected(peer);
}

void Mirror::apply(std::span<const std::byte> records) {
  Update::Record record{};
  while (records.size() >= sizeof(record)) {
    std::memcpy(&record, records.data(), sizeof(record));
    records = records.subspan(sizeof(record));
    if (record.action == Update::Action::kEnd) return;
    if (record.bytes > records.size() || record.offset > segment_.size() ||
        record.bytes > segment_.size() - record.offset) {
      break;
    }
    std::byte* place = segment_.data() + record.offset;
    if (record.action == Update::Action::kCopy) {
      std::memcpy(place, records.data(), record.bytes);
    } else if (record.action == Update::Action::kFail) {
      listener_.failed(std::string(reinterpret_cast<const char*>(records.data()), record.bytes));
    } else if (uint64_t value = 0; record.bytes == sizeof(value)) {
      std::memcpy(&value, records.data(), sizeof(value));
      reinterpret_cast<Counter*>(place)->store(value);
    }
    records = records.subspan(record.bytes);
  }
  listener_.failed("a message from another host was malformed");
}

}  // namespace anypu::collectives
