#pragma once

#include <functional>
#include <mutex>

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>
#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

// A GPU for tests, behind PyTorch's interfaces for CUDA. It is unforgiving where a real one is:
// - Its addresses are not mapped, so the host crashes if it touches one.
// - What a kernel writes arrives only when its stream is made to get that far.
// - Kernels refuse tensors of two devices.
// - Products, convolutions and pooling refuse integers, and TF32 loses its bits.
namespace stand_in {

inline constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;

inline char* real_address(const void* address) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & ~kDeviceBit);
}

// Guards all streams.
std::unique_lock<std::recursive_mutex> lock_gpus();
c10::Stream current_stream(c10::DeviceIndex device = -1);
void defer(c10::Stream stream, std::function<void()> effect);
// Runs at once if the stream has nothing pending.
void after_pending(c10::Stream stream, std::function<void()> effect);
void finish(c10::Stream stream);

c10::Allocator& allocator();

// Refuses or changes the host views that a CPU kernel is about to get, where CUDA computes otherwise.
void imitate_arithmetic(const c10::FunctionSchema& schema, torch::jit::Stack& arguments);

// Defines `stand_in::NAME` for each `aten::NAME` whose CUDA kernel is not like a CPU kernel.
void define_gpu_operators();

}  // namespace stand_in
