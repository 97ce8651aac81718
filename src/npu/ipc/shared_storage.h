#pragma once

#include <c10/core/Storage.h>

#include "npu/ipc/shared_file.h"

// Lends device memory to other processes of the same user and host. Thread-safe.
namespace anypu::npu {

// The segment's file and size, the storage's offset and size, the slot that says when the sender's work is
// done, and the slot that receivers hold.
using StorageHandle =
    std::tuple<SharedFile::Address, size_t, size_t, size_t, SharedFile::Slot, SharedFile::Slot>;

// Keeps the storage, and its size, until it has been received and every receiver has let go or died.
// Never waits for a stream. The storage must not be empty.
StorageHandle lend_storage(const c10::Storage& storage);

// The same memory, on `device`, whose current stream waits for the work that the sender's had at the lending.
c10::Storage receive_storage(const StorageHandle& handle, int device);

// Lets go of what receivers have returned. Lending does so too.
void collect_returned_storages();

}  // namespace anypu::npu
