#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "stand_in.h"

namespace stand_in {
namespace {

constexpr size_t kCapacity = size_t{6} << 30;
std::atomic<bool> started{false};
std::atomic<size_t> bytes_in_use{0};
std::array<std::atomic<size_t>, 2> bytes_ever_taken{};

struct Allocation {
  void* memory;
  size_t bytes;
  c10::Stream stream;
};

// As in PyTorch's, memory is safe until its own stream has passed the free.
struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(started, "CUDA has not been initialized");
    const c10::Stream stream = current_stream();
    if (bytes == 0) return {nullptr, stream.device()};
    TORCH_CHECK_WITH(OutOfMemoryError, bytes_in_use + bytes <= kCapacity, "CUDA out of memory");
    bytes_in_use += bytes;
    bytes_ever_taken.at(stream.device_index()) += bytes;
    auto* allocation = new Allocation{c10::alloc_cpu(bytes), bytes, stream};
    return {reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(allocation->memory) | kDeviceBit), allocation,
            release, stream.device()};
  }
  static void release(void* context) {
    const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    bytes_in_use -= allocation->bytes;
    after_pending(allocation->stream, [memory = allocation->memory] { c10::free_cpu(memory); });
  }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    for (const c10::DeviceIndex gpu : {0, 1}) finish(c10::Stream(c10::Stream::DEFAULT, {c10::kCUDA, gpu}));
  }
  bool initialized() override { return started; }

  [[noreturn]] static void unused() {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "the stand-in lacks this part of an allocator");
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override { unused(); }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override { unused(); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*gpu*/) override { unused(); }
  void resetAccumulatedStats(c10::DeviceIndex /*gpu*/) override { unused(); }
  void resetPeakStats(c10::DeviceIndex /*gpu*/) override { unused(); }
};

struct PinnedMemory final : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override { return c10::GetDefaultCPUAllocator()->allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool record_event(void* /*address*/, void* /*context*/, c10::Stream /*stream*/) override { return false; }
  void empty_cache() override { DeviceMemory::unused(); }
  at::HostStats get_stats() override { DeviceMemory::unused(); }
  void reset_accumulated_stats() override { DeviceMemory::unused(); }
  void reset_peak_stats() override { DeviceMemory::unused(); }
};

const bool kAllocatorsSet = [] {
  c10::SetAllocator(c10::kCUDA, &allocator());
  at::setHostAllocator(c10::kCUDA, new PinnedMemory());
  return true;
}();

}  // namespace

// For tests, through ctypes.
extern "C" size_t stand_in_bytes_ever_taken(int gpu) { return bytes_ever_taken.at(gpu); }

c10::Allocator& allocator() {
  static auto& memory = *new DeviceMemory();
  return memory;
}

}  // namespace stand_in

namespace at {

// PyTorch finds it by this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*arguments*/) {}
  void init() const override { stand_in::started = true; }
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return deviceCount() > 0; }
  bool isAvailable() const override { return hasCUDA(); }
  DeviceIndex deviceCount() const override { return c10::impl::getDeviceGuardImpl(kCUDA)->deviceCount(); }
  bool hasPrimaryContext(DeviceIndex /*gpu*/) const override { return stand_in::started; }
  Allocator* getPinnedMemoryAllocator() const override { return getHostAllocator(kCUDA); }
  const Generator& getDefaultGenerator(DeviceIndex gpu) const override {
    static const auto& generators =
        *new std::array{detail::createCPUGenerator(), detail::createCPUGenerator()};
    return generators.at(stand_in::current_stream(gpu).device_index());
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at
