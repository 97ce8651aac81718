#pragma once

#include <map>
#include <memory>
#include <string>

#include <c10/core/Storage.h>

namespace c10d {
class Store;
}

// Device memory that other ranks of one host read and write directly.
namespace anypu::distributed {

using StoragesByRank = std::map<int, c10::Storage>;

// Each of the peers must call it too, with this rank among its own. The result includes this rank's. `key`
// must be new to the store. Blocks.
StoragesByRank exchange_storages(c10d::Store& store, const std::string& key, int rank,
                                 c10::ArrayRef<int> peers, const c10::Storage& own);

struct Windows {
  int rank, ranks;
  StoragesByRank by_rank;
};

// Null if there is no such communicator, or it has no window. Thread-safe.
std::shared_ptr<const Windows> windows_of(const std::string& group);

}  // namespace anypu::distributed
