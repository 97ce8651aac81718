#pragma once

#include <cstdint>

#include "runtime/streams/stream.h"

// Streams outside the two pools of priorities. Thread-safe.
namespace anypu::npu {

// What a program gets from the card's runtime by itself, and wraps as an ExternalStream.
const runtime::Stream& create_external_stream(int device);
// Waits for its work. False unless it was created and not yet destroyed.
bool destroy_external_stream(uintptr_t handle);
// Throws unless the device has a stream with that handle.
const runtime::Stream& stream_of_handle(int device, uintptr_t handle);

// Throws as a card does for a use that it does not allow an external stream. `words` are the card's.
void refuse_for_external_stream(const char* operation, const char* words);
void check_not_external(const runtime::Stream& stream, const char* operation, const char* words = "");

// In turn from a pool of four. On a card they bypass the host's launch queue, which changes no order.
const runtime::Stream& next_sync_launch_stream(int device);

}  // namespace anypu::npu
