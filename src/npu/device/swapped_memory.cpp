#include "npu/device/swapped_memory.h"

#include <memory>
#include <sys/mman.h>

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/TensorFactories.h>
#include <c10/core/DeviceGuard.h>

#include "npu/errors.h"
#include "npu/handles.h"
#include "npu/kernels/executor.h"

namespace anypu::npu {
namespace {

struct SwappedPages {
  // The addresses stay mapped, since nothing tells a graph that it has lost them.
  ~SwappedPages() { madvise(first, bytes, MADV_DONTNEED); }

  void* first;
  size_t bytes;
};

// A card waits for its streams here. This may be one of their threads, so the last of them frees the pages.
void free_swapped_pages(void* context) {
  if (runtime::Runtime::in_bad_fork()) return;
  const std::shared_ptr<SwappedPages> pages(static_cast<SwappedPages*>(context));
  for (int index = 0; index < runtime::Runtime::device_count(); ++index) {
    const runtime::Device& device = runtime_device(index);
    for (int id = 0; id < device.stream_count(); ++id) {
      runtime::Queue& queue = device.stream(id).queue();
      if (!queue.idle()) queue.submit(runtime::make_task([pages] {}));
    }
  }
}

struct SwappedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device = npu_device(runtime::current_device());
    if (bytes == 0) return {nullptr, device};
    void* first = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, first != MAP_FAILED, "The host has no ", bytes,
                     " bytes for swapped memory", pta_error(ErrorCode::kMemory));
    return {first, new SwappedPages{first, bytes}, free_swapped_pages, device};
  }
  bool is_simple_data_ptr(const c10::DataPtr& /*data*/) const override { return false; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    c10::GetAllocator(kNpu)->copy_data(to, from, bytes);
  }
};

}  // namespace

at::Tensor empty_with_swapped_memory(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                                     std::optional<at::Device> device) {
  static auto& allocator = *new SwappedAllocator();
  TORCH_CHECK(!device || device->is_privateuseone(), "Swapped memory belongs to an npu device, not to ",
              *device, pta_error(ErrorCode::kParam));
  TORCH_CHECK(executor().abilities.memory_is_on_host,
              "Swapped memory is not supported by anypu: a GPU's kernels cannot use it",
              pta_error(ErrorCode::kNotSupported));
  runtime::Runtime::get();
  const c10::DeviceGuard guard(device.value_or(kNpu));
  at::Tensor tensor =
      at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                c10::dtype_or_default(dtype), std::nullopt);
  const at::Context& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory())
    at::native::fill_empty_deterministic_(tensor);
  return tensor;
}

}  // namespace anypu::npu
