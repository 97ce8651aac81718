#pragma once

#include "npu/ipc/shared_file.h"

namespace anypu::npu {

// Moves the pages into a new file, keeping their addresses and contents. A thread that writes to them
// meanwhile is stopped until the end, so streams can go on running.
std::shared_ptr<SharedFile> move_into_file(char* start, size_t bytes);

// Maps the file's first bytes, for this process but not its forked children.
char* map_shared(const SharedFile& file, size_t bytes, char* in_place_of = nullptr);

}  // namespace anypu::npu
