// Symmetric memory as the vendor has it: the peers' buffers, and no signals.
#include "torch_compat/symmetric_memory.h"

#include <numeric>

#include <ATen/ops/tensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "base/error.h"
#include "distributed/engine_backend.h"
#include "distributed/registration.h"
#include "distributed/windows.h"
#include "npu/device/allocator.h"
#include "npu/handles.h"
#include "npu/kernels/executor.h"

namespace anypu::distributed {
namespace {

using c10d::symmetric_memory::SymmetricMemory;

std::string symmetric_error(ErrorCode code) { return error_line(ErrorModule::kDist, code); }

[[noreturn]] void refuse_symmetric(const char* feature) {
  TORCH_CHECK(false, "Symmetric memory on npu has no ", feature, symmetric_error(ErrorCode::kNotSupported));
}

class NpuSymmetricMemory final : public torch_compat::SymmetricMemory {
 public:
  NpuSymmetricMemory(const c10d::ProcessGroup& group, size_t bytes, c10::Device device,
                     StoragesByRank buffers)
      : rank_(group.getRank()),
        ranks_(group.getSize()),
        bytes_(bytes),
        device_(device),
        buffers_(std::move(buffers)) {}

  size_t get_buffer_size() override { return bytes_; }
  size_t get_offset() override { return 0; }
  int get_rank() override { return rank_; }
  int get_world_size() override { return ranks_; }
  c10::Device get_device() override { return device_; }

  std::vector<void*> get_buffer_ptrs() override {
    if (buffers_.empty()) refuse_symmetric("access to buffers on another host, or with --on cuda");
    std::vector<void*> addresses;
    for (const auto& [rank, storage] : buffers_) addresses.push_back(storage.mutable_data());
    return addresses;
  }
  void** get_buffer_ptrs_dev() override { refuse_symmetric("table of buffers on the device"); }
  std::vector<void*> get_signal_pad_ptrs() override { refuse_symmetric("signal pads"); }
  void** get_signal_pad_ptrs_dev() override { refuse_symmetric("signal pads"); }
  bool has_multicast_support() override { return false; }
  void* get_multicast_ptr() override { return nullptr; }
  void barrier(int /*channel*/, size_t /*timeout_ms*/) override { refuse_symmetric("signals"); }
  void put_signal(int /*rank*/, int /*channel*/, size_t /*timeout_ms*/) override {
    refuse_symmetric("signals");
  }
  void wait_signal(int /*rank*/, int /*channel*/, size_t /*timeout_ms*/) override {
    refuse_symmetric("signals");
  }

 private:
  int rank_;
  int ranks_;
  size_t bytes_;
  c10::Device device_;
  StoragesByRank buffers_;
};

class NpuSymmetricAllocator final : public torch_compat::SymmetricMemoryAllocator {
 public:
  void* alloc(size_t size, int device, const std::optional<std::string>& group_name) override {
    const c10::DeviceGuard guard(npu::npu_device(npu::index_or_current(device)));
    c10::Storage data(c10::Storage::use_byte_size_t(), std::max<size_t>(size, 1), &npu::device_allocator());
    void* address = data.mutable_data();
    const std::lock_guard lock(mutex_);
    allocations_.emplace(address, Allocation{std::move(data), size, group_name, {}});
    return address;
  }

  void free(void* address) override {
    const std::lock_guard lock(mutex_);
    allocations_.erase(address);
  }

  size_t get_alloc_size(void* address) override {
    const Allocation* allocation = find(address);
    TORCH_CHECK(allocation != nullptr, "This is not symmetric memory", symmetric_error(ErrorCode::kPointer));
    return allocation->bytes;
  }

  c10::intrusive_ptr<SymmetricMemory> rendezvous(void* address,
                                                 const std::optional<std::string>& group_name) override {
    Allocation* allocation = find(address);
    if (allocation == nullptr) return nullptr;
    const auto& name = group_name ? group_name : allocation->group_name;
    TORCH_CHECK(name, "A rendezvous needs a group", symmetric_error(ErrorCode::kParam));
    auto& handle = allocation->handles[*name];
    if (!handle) handle = meet(*c10d::resolve_process_group(*name), *allocation);
    return handle;
  }

  bool has_multicast_support(int /*device*/) override { return false; }
  c10::DeviceType supported_device_type() override { return npu::kNpu; }
  std::string name() override { return "NPUSHMEM"; }

 private:
  struct Allocation {
    c10::Storage data;
    size_t bytes;
    std::optional<std::string> group_name;
    std::map<std::string, c10::intrusive_ptr<SymmetricMemory>> handles;
  };

  Allocation* find(void* address) {
    const std::lock_guard lock(mutex_);
    const auto found = allocations_.find(address);
    return found == allocations_.end() ? nullptr : &found->second;
  }

  static c10::intrusive_ptr<SymmetricMemory> meet(c10d::ProcessGroup& group, const Allocation& allocation) {
    const c10::Device device = allocation.data.device();
    const auto bytes = static_cast<int64_t>(allocation.bytes);
    std::vector<at::Tensor> extremes{at::tensor({bytes, -bytes}).to(device)};
    group.allreduce(extremes, {.reduceOp = c10d::ReduceOp::MAX})->wait();
    const auto largest = extremes[0][0].item<int64_t>(), smallest = -extremes[0][1].item<int64_t>();
    TORCH_CHECK(largest == smallest, "Symmetric memory must have one size on all ranks, but it has from ",
                smallest, " to ", largest, " bytes", symmetric_error(ErrorCode::kParam));
    return c10::make_intrusive<NpuSymmetricMemory>(group, allocation.bytes, device,
                                                   share(group, allocation.data));
  }

  // Empty where the ranks cannot map each other's memory.
  static StoragesByRank share(c10d::ProcessGroup& group, const c10::Storage& own) {
    auto* backend = dynamic_cast<EngineBackend*>(group.getBackend(npu::kNpu).get());
    if (backend == nullptr || !backend->is_on_one_host() || !npu::executor().abilities.memory_is_on_host)
      return {};
    c10d::Store& store = *backend->spec().store;
    const int64_t turn = store.add(c10::str("anypu/symmetric/", group.getRank()), 1);
    std::vector<int> everyone(group.getSize());
    std::iota(everyone.begin(), everyone.end(), 0);
    return exchange_storages(store, c10::str("symmetric/", turn), group.getRank(), everyone, own);
  }

  std::mutex mutex_;
  std::map<void*, Allocation> allocations_;
};

}  // namespace

void register_symmetric_allocator() {
  // Leaked, like the allocator whose memory it holds.
  static const auto* allocator = new c10::intrusive_ptr(c10::make_intrusive<NpuSymmetricAllocator>());
  c10d::symmetric_memory::register_allocator(npu::kNpu, *allocator);
}

}  // namespace anypu::distributed
