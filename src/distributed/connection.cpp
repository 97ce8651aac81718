#include "distributed/connection.h"

#include <unistd.h>

#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "distributed/gloo_network.h"
#include "runtime/runtime.h"

namespace anypu::distributed {
namespace {

class TorchStore final : public collectives::Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }

  std::optional<std::string> find(const std::string& key) override {
    return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

std::string generation_key(const GroupSpec& spec) { return c10::str("anypu/generation/", spec.rank); }

std::shared_ptr<collectives::Communicator> join_group(collectives::Store& store,
                                                      const collectives::GroupOptions& options) {
  return {new collectives::Communicator(store, options), [owner = getpid()](auto* communicator) {
            if (getpid() == owner) delete communicator;
          }};
}

std::shared_ptr<collectives::Communicator> play_alone(const GroupSpec& spec,
                                                      c10::intrusive_ptr<c10d::Store> shared) {
  std::set<int> running{spec.rank};
  for (int rank = 0; rank < spec.size; ++rank) {
    if (runtime::Runtime::settings().played_ranks.contains(
            spec.global_ranks.empty() ? rank : spec.global_ranks[rank]))
      running.insert(rank);
  }
  TorchStore own(c10::make_intrusive<c10d::HashStore>());
  const auto communicator = join_group(own, {.timeout = spec.timeout});
  communicator->play(
      {spec.rank, spec.size, std::move(running), std::make_shared<TorchStore>(std::move(shared))});
  return communicator;
}

}  // namespace

int64_t generation_of(const GroupSpec& spec) { return spec.store->add(generation_key(spec), 0); }

std::shared_ptr<collectives::Communicator> connect(const GroupSpec& spec, int threads_per_rank) {
  // A launcher's store outlives a group, and the next group may get the same name.
  const int64_t generation = spec.store->add(generation_key(spec), 1);
  const auto prefixed = c10::make_intrusive<c10d::PrefixStore>(c10::str("anypu/", generation), spec.store);
  if (!runtime::Runtime::settings().played_ranks.empty()) return play_alone(spec, prefixed);
  TorchStore store(prefixed);
  // The group calls this once, before its constructor returns.
  const auto connect_network = [&] { return connect_gloo(prefixed, spec.rank, spec.size, spec.timeout); };
  const collectives::GroupOptions options{.rank = spec.rank,
                                          .size = spec.size,
                                          .timeout = spec.timeout,
                                          .global_ranks = spec.global_ranks,
                                          .connect_network = connect_network,
                                          .threads_per_rank = threads_per_rank};
  return join_group(store, options);
}

}  // namespace anypu::distributed
