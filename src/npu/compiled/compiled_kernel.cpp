#include "npu/compiled/compiled_kernel.h"

#include <bit>
#include <map>
#include <mutex>

#include "cuda_driver/gpu_function.h"
#include "npu/findings/source_line.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"
#include "npu/launch/launch.h"

namespace anypu::npu {

CompiledKernel::CompiledKernel(const std::string& name, Entry entry, bool needs_gpu,
                               std::vector<bool> written)
    : name_(intern(name)),
      entry_(std::make_shared<Entry>(std::move(entry))),
      needs_gpu_(needs_gpu),
      written_(std::move(written)) {}

CompiledKernel CompiledKernel::for_host(const std::string& name, uintptr_t entry, std::vector<bool> written) {
  const auto function = reinterpret_cast<void (*)(const uint64_t*)>(entry);
  return {name, [function](std::span<uint64_t> words) { function(words.data()); }, false, std::move(written)};
}

CompiledKernel CompiledKernel::for_gpu(const std::string& name, std::string code, unsigned threads,
                                       unsigned shared_bytes, std::vector<bool> written) {
  struct Loaded {
    std::mutex mutex;
    std::map<c10::DeviceIndex, cuda_driver::GpuFunction> by_device;
  };
  auto entry = [=, code = std::move(code), loaded = std::make_shared<Loaded>()](std::span<uint64_t> words) {
    const c10::Device device = executor().running_device();
    std::unique_lock lock(loaded->mutex);
    const cuda_driver::GpuFunction& function =
        loaded->by_device.try_emplace(device.index(), code, name.c_str(), threads, shared_bytes, device)
            .first->second;
    lock.unlock();
    c10::SmallVector<void*, 16> arguments;
    for (uint64_t& word : words.subspan(3)) arguments.push_back(&word);
    const auto blocks = [&](size_t axis) { return static_cast<unsigned>(words[axis]); };
    function.launch({blocks(0), blocks(1), blocks(2)}, arguments.data());
  };
  return {name, std::move(entry), true, std::move(written)};
}

void CompiledKernel::operator()(c10::ArrayRef<c10::IValue> arguments) const {
  TORCH_CHECK(arguments.size() == written_.size(), name_, " takes ", written_.size(), " arguments, not ",
              arguments.size());
  const auto on_device = std::ranges::find_if(arguments, [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().is_privateuseone();
  });
  const bool queued = on_device != arguments.end();

  std::vector<uint64_t> words;
  c10::SmallVector<Access, 8> accesses;
  std::vector<at::Tensor> host_copies;
  bool uses_host_memory = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor()) {
      words.push_back(arguments[i].isInt() ? arguments[i].toInt()
                                           : std::bit_cast<uint64_t>(arguments[i].toDouble()));
      continue;
    }
    const at::Tensor* tensor = &arguments[i].toTensor();
    check_within_storage(*tensor, name_);
    if (tensor->is_privateuseone()) {
      TORCH_CHECK(tensor->device() == on_device->toTensor().device(), name_,
                  " expects tensors on one device, but got ", on_device->toTensor().device(), " and ",
                  tensor->device());
      accesses.push_back(Access::of(*tensor, written_[i]));
    } else if (queued && !written_[i] && tensor->dim() == 0) {
      // The caller may change or free it as soon as this returns.
      const KernelScope scope;
      tensor = &host_copies.emplace_back(alias_of(*tensor).clone());
    } else {
      uses_host_memory = true;
    }
    words.push_back(
        reinterpret_cast<uint64_t>(written_[i] ? tensor->mutable_data_ptr() : tensor->const_data_ptr()));
  }
  const bool on_host = !queued || executor().abilities.memory_is_on_host;
  TORCH_CHECK(needs_gpu_ ? !on_host && !uses_host_memory && host_copies.empty() : on_host, name_,
              " was compiled for ", needs_gpu_ ? "a GPU" : "the CPU",
              ", and cannot reach these tensors' memory");
  if (!queued) return (*entry_)(words);

  const runtime::Stream& stream = runtime::current_stream(on_device->toTensor().device().index());
  FunctionWork work([entry = entry_, words = std::move(words),
                     host_copies = std::move(host_copies)]() mutable { (*entry)(words); });
  launch(stream, {.name = name_,
                  .kind = uses_host_memory ? LaunchKind::kHostRead : LaunchKind::kKernel,
                  .accesses = accesses,
                  .work = std::move(work)});
}

}  // namespace anypu::npu
