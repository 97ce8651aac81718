#include "runtime/dry/ledger.h"

#include <algorithm>
#include <pthread.h>

#include "runtime/report/fit.h"

namespace anypu::runtime {
namespace {

// Packed weights are integers too, and must not fill the machine.
constexpr size_t kMostIndexBytesInAll = size_t{512} << 20;

bool holds_many_indices(const DryAllocation& entry) {
  return entry.holds_values && entry.origin.requested > kMostValueBytes;
}

}  // namespace

Ledger& Ledger::of_process() {
  static auto& ledger = *new Ledger();
  // A DataLoader's worker notes its reads too, and may be forked while the figures are being published.
  constexpr auto unlock = [] { ledger.mutex_.unlock(); };
  [[maybe_unused]] static const int watching = pthread_atfork([] { ledger.mutex_.lock(); }, unlock, unlock);
  return ledger;
}

void Ledger::add(const DryAllocation::Origin& origin, MemoryKind guess, int64_t reserved) {
  const auto entry = std::make_shared<DryAllocation>(origin, guess);
  const std::lock_guard lock(mutex_);
  entry->ordinal = ++allocations_;
  live_[origin.address] = entry;
  Account& account = accounts_[origin.device];
  account.allocated += static_cast<int64_t>(origin.size);
  account.peak_reserved = std::max(account.peak_reserved, reserved);
  if (account.allocated <= account.peak_allocated) return;
  account.peak_allocated = account.allocated;
  mark_peak(account, reserved);
}

void Ledger::mark_peak(Account& account, int64_t reserved) const {
  account.reserved_at_peak = reserved;
  account.last_of_peak = allocations_;
  account.freed_since_peak.clear();
}

Ledger::Entry Ledger::remove(const void* address) {
  const std::lock_guard lock(mutex_);
  Entry entry = std::move(live_.extract(address).mapped());
  const DryAllocation::Origin& origin = entry->origin;
  if (holds_many_indices(*entry)) {
    index_bytes_ -= origin.requested;
    // Or else such tensors would in time touch every page of the large pool.
    if (entry.use_count() == 1) zero_lazily(origin.address, origin.requested);
  }
  Account& account = accounts_[origin.device];
  account.allocated -= static_cast<int64_t>(origin.size);
  if (entry->ordinal <= account.last_of_peak) account.freed_since_peak.push_back(entry);
  return entry;
}

Ledger::Entry Ledger::find(const void* address) const {
  const auto after = live_.upper_bound(address);
  if (after == live_.begin()) return nullptr;
  const Entry& entry = std::prev(after)->second;
  return address < entry->origin.address + entry->origin.size ? entry : nullptr;
}

Ledger::Entry Ledger::use(const void* address, bool as_indices) {
  const std::lock_guard lock(mutex_);
  Entry entry = find(address);
  if (entry == nullptr || std::exchange(entry->is_used, true)) return entry;
  const size_t bytes = entry->origin.requested;
  entry->holds_values = bytes <= kMostValueBytes || (as_indices && bytes <= kMostIndexBytes &&
                                                     index_bytes_ + bytes <= kMostIndexBytesInAll);
  if (holds_many_indices(*entry)) index_bytes_ += bytes;
  return entry;
}

void Ledger::add_companion(const void* address, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  live_.at(address)->companion_bytes += bytes;
}

void Ledger::label(const void* address, MemoryKind kind) {
  const std::lock_guard lock(mutex_);
  const Entry entry = find(address);
  if (entry != nullptr && !std::exchange(entry->is_labelled, true)) entry->kind = kind;
}

void Ledger::end_step(int64_t steps) {
  const std::lock_guard lock(mutex_);
  steps_ = std::max(steps_, steps);
  for (const auto& [address, entry] : live_) {
    if (!entry->is_labelled && entry->kind == MemoryKind::kActivations) entry->kind = MemoryKind::kBuffers;
  }
}

void Ledger::note_shortage(int device, Shortage shortage, int64_t reserved) {
  const std::lock_guard lock(mutex_);
  Account& account = accounts_[device];
  ++account.shortages;
  account.shortage = shortage;
  mark_peak(account, reserved);
}

void Ledger::add_outside(int device, Outside part, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  Account& account = accounts_[device];
  account.peak_outside[part] = std::max(account.peak_outside[part], account.outside[part] += bytes);
}

void Ledger::note_unknown_read(const char* operation, const char* line) {
  const std::lock_guard lock(mutex_);
  ++unknown_reads_[{operation, line}];
}

Json Ledger::account_json(int device, const Account& account) const {
  std::map<std::pair<MemoryKind, const char*>, std::pair<int64_t, int64_t>> holders;
  const auto count = [&](const DryAllocation& entry, bool lasts) {
    const bool is_buffer = lasts && !entry.is_labelled && entry.kind == MemoryKind::kActivations;
    auto& [bytes, tensors] = holders[{is_buffer ? MemoryKind::kBuffers : entry.kind, entry.origin.line}];
    bytes += static_cast<int64_t>(entry.origin.size);
    ++tensors;
  };
  for (const Entry& entry : account.freed_since_peak) count(*entry, /*lasts=*/false);
  // A server has no step for its cache to outlive.
  const bool lasts = steps_ == 0 && account.shortages == 0;
  for (const auto& [address, entry] : live_) {
    if (entry->origin.device == device && entry->ordinal <= account.last_of_peak) count(*entry, lasts);
  }
  Json::Array live;
  for (const auto& [key, held] : holders) {
    live.push_back(Json::object({{"kind", kMemoryKinds.at(static_cast<size_t>(key.first))},
                                 {"line", key.second},
                                 {"bytes", held.first},
                                 {"tensors", held.second}}));
  }
  auto outside = account.peak_outside;
  Json json = Json::object({{"device", device},
                            {"allocated", account.peak_allocated},
                            {"reserved", account.peak_reserved},
                            {"reserved_at_peak", account.reserved_at_peak},
                            {"workspace", outside[Outside::kWorkspace]},
                            {"collective_buffers", outside[Outside::kCollectives]},
                            {"attention", outside[Outside::kAttention]}});
  json.add("live", std::move(live));
  if (account.shortages == 0) return json;
  json.add("out_of_memory", Json::object({{"count", account.shortages},
                                          {"line", account.shortage.line},
                                          {"requested", account.shortage.requested},
                                          {"lacking", account.shortage.lacking}}));
  return json;
}

Json Ledger::to_json(bool counts_outside) const {
  const std::lock_guard lock(mutex_);
  Json::Array devices, reads;
  for (const auto& [device, account] : accounts_) devices.push_back(account_json(device, account));
  for (const auto& [key, count] : unknown_reads_)
    reads.push_back(Json::object({{"operator", key.first}, {"line", key.second}, {"count", count}}));
  Json json = Json::object({{"steps", steps_},
                            {"launches", launches_.load()},
                            {"finished", is_finished_.load()},
                            {"counts_outside", counts_outside}});
  json.add("devices", std::move(devices));
  json.add("unknown_reads", std::move(reads));
  return json;
}

}  // namespace anypu::runtime
