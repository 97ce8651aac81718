#include "distributed/windows.h"

#include <cstring>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "npu/ipc/shared_storage.h"

namespace anypu::distributed {
namespace {

// The handle's numbers, which all fit.
using HandleWords = std::array<int64_t, 8>;

std::vector<uint8_t> handle_as_bytes(const npu::StorageHandle& handle) {
  const auto& [address, segment, offset, bytes, ready, slot] = handle;
  const auto words = std::apply([](auto... each) { return HandleWords{static_cast<int64_t>(each)...}; },
                                std::tuple_cat(address, std::tie(segment, offset, bytes, ready, slot)));
  std::vector<uint8_t> packed(sizeof(words));
  std::memcpy(packed.data(), words.data(), sizeof(words));
  return packed;
}

npu::StorageHandle handle_from_bytes(const std::vector<uint8_t>& packed) {
  HandleWords words{};
  TORCH_INTERNAL_ASSERT(packed.size() == sizeof(words));
  std::memcpy(words.data(), packed.data(), sizeof(words));
  return std::tuple(std::tuple(words[0], words[1], words[2]), words[3], words[4], words[5], words[6],
                    words[7]);
}

}  // namespace

StoragesByRank exchange_storages(c10d::Store& store, const std::string& key, int rank,
                                 c10::ArrayRef<int> peers, const c10::Storage& own) {
  const auto key_of = [&](int from, int to) { return c10::str("anypu/", key, "/", from, ">", to); };
  StoragesByRank storages{{rank, own}};
  for (const int peer : peers) {
    if (storages.try_emplace(peer).second)
      store.set(key_of(rank, peer), handle_as_bytes(npu::lend_storage(own)));
  }
  for (auto& [peer, storage] : storages) {
    if (peer == rank) continue;
    storage = npu::receive_storage(handle_from_bytes(store.get(key_of(peer, rank))), own.device().index());
    store.set(key_of(peer, rank) + "/received", std::vector<uint8_t>{1});
  }
  // A rank that exited before its peers had opened its memory would take it away.
  for (const auto& [peer, storage] : storages) {
    if (peer != rank) store.wait({key_of(rank, peer) + "/received"});
  }
  return storages;
}

}  // namespace anypu::distributed
