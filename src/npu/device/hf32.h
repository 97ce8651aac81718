#pragma once

#include <string_view>

namespace anypu::npu {

// The vendor's allow_hf32 flags, whose owner is "matmul" or "conv". On a GPU they set TF32, and a change
// waits for queued work, which would otherwise see it. On the CPU they are only stored. Thread-safe.
bool allows_hf32(std::string_view owner);
void allow_hf32(std::string_view owner, bool allowed);
// Tells the executor, which a change does by itself.
void apply_hf32();

}  // namespace anypu::npu
