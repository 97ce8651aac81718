#include "collectives/steps.h"

#include "collectives/diagnosis.h"

namespace anypu::collectives {

void Steps::begin(const CollectiveSignature& signature) {
  group_.throw_if_failed();
  if (signature.operation != Operation::kSetUp) ++sequence_;
  signature_ = signature;
  is_first_step_ = true;
  has_pair_counts_ = false;
  is_tiny_ = signature.count * size_of(signature.type) <= kCacheLine - sizeof(StepHeader);
}

void Steps::publish() {
  StepHeader& header = layout_.header(group_.rank(), ++step_);
  header.signature = signature_;
  header.reached.store(sequence_ * 256 + static_cast<uint64_t>(signature_.operation),
                       std::memory_order_relaxed);
  header.step.store(step_);
  next_awaited_ = 0;
  if (group_.mirror() != nullptr) send_updates();
  // Only the last rank to publish wakes the others.
  if (Doorbell& bell = layout_.group().steps; bell.has_sleepers() && all_published()) bell.ring();
}

void Steps::await() {
  group_.wait(
      layout_.group().steps, timeout_, [this] { return all_published(); },
      [this](bool time_is_up) { check_peers(time_is_up); });
  if (group_.mirror() != nullptr) group_.mirror()->flush(timeout_);
  if (std::exchange(is_first_step_, false)) check_agreement();
}

bool Steps::all_published() {
  while (next_awaited_ < group_.size() && has_published(next_awaited_)) ++next_awaited_;
  return next_awaited_ == group_.size();
}

void Steps::check_peers(bool time_is_up) {
  std::vector<int> gone, missing;
  for (int peer = 0; peer < group_.size(); ++peer) {
    // A peer on another host may have finished the step while parts of it are still on their way here.
    if (group_.is_gone(peer) && !(group_.is_remote(peer) && has_published(peer))) gone.push_back(peer);
  }
  for (int peer = 0; peer < group_.size(); ++peer) {
    if (!has_published(peer)) missing.push_back(peer);
  }
  if (missing.empty() || (gone.empty() && !time_is_up)) return;
  const std::string what = name_collective(layout_.header(group_.rank(), step_).reached.load());
  group_.fail(gone.empty() ? explain_timeout(group_, what, timeout_, missing)
                           : explain_absence(group_, what, gone));
}

void Steps::check_agreement() {
  const int size = group_.size();
  for (int peer = 0; peer < size; ++peer) {
    if (layout_.header(peer, step_).signature != signature_) group_.fail(explain_signatures(group_, step_));
  }
  if (!has_pair_counts_) return;
  largest_pair_count_ = 0;
  for (int from = 0; from < size; ++from) {
    for (int to = 0; to < size; ++to) {
      const uint64_t count = layout_.pair_counts(from, step_)[to].to_peer;
      if (count != layout_.pair_counts(to, step_)[from].from_peer) {
        group_.fail(explain_counts(group_, step_, from, to));
      }
      if (from != to) largest_pair_count_ = std::max(largest_pair_count_, count);
    }
  }
}

void Steps::add_to_updates(const void* start, size_t bytes, int reader) {
  for (int host = 0; host < group_.size(); ++host) {
    if (group_.host_of(host) != host || !group_.is_remote(host)) continue;
    if (reader != kEveryone && group_.host_of(reader) != host) continue;
    updates_by_host_.try_emplace(host, group_.segment()).first->second.copy(start, bytes);
  }
}

void Steps::send_updates() {
  const StepHeader& header = layout_.header(group_.rank(), step_);
  add_to_updates(&header.signature, sizeof(CollectiveSignature), kEveryone);
  for (auto& [host, update] : updates_by_host_) {
    update.store(header.reached);
    update.store(header.step);
    group_.mirror()->send(group_.relay_of(group_.rank(), host), std::move(update));
  }
  updates_by_host_.clear();
}

}  // namespace anypu::collectives
