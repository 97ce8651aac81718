#include "npu/tools/compiled_kernel.h"

#include <bit>

#include "npu/alias.h"
#include "npu/checks/source_line.h"
#include "npu/launch.h"

namespace anypu::npu {

CompiledKernel::CompiledKernel(const std::string& name, uintptr_t entry, std::vector<bool> written)
    : name_(intern(name)), entry_(reinterpret_cast<decltype(entry_)>(entry)), written_(std::move(written)) {}

void CompiledKernel::operator()(c10::ArrayRef<c10::IValue> arguments) const {
  TORCH_CHECK(arguments.size() == written_.size(), name_, " takes ", written_.size(), " arguments, not ",
              arguments.size());
  const auto on_device = std::ranges::find_if(arguments, [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().is_privateuseone();
  });
  const bool queued = on_device != arguments.end();

  TORCH_CHECK(!queued || !on_gpu(), name_, " is C++ that Inductor generated, and cannot read a GPU's memory");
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
  if (!queued) return entry_(words.data());

  const runtime::Stream& stream = runtime::current_stream(on_device->toTensor().device().index());
  auto work = [entry = entry_, words = std::move(words), host_copies = std::move(host_copies)] {
    entry(words.data());
  };
  if (uses_host_memory || (runtime::Runtime::operators_block() && stream.capture() == nullptr)) {
    launch_and_wait(stream, name_, accesses, work);
  } else {
    launch(torch_stream(stream), name_, accesses, std::move(work));
  }
}

}  // namespace anypu::npu
