#include "npu/launch/selection.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>

#include "npu/handles.h"
#include "npu/kernels/alias.h"
#include "npu/kernels/executor.h"
#include "npu/launch/access.h"

namespace anypu::npu {
namespace {

class PickedElements final : public runtime::Selection {
 public:
  PickedElements(const at::Tensor& target, Picker pick)
      : first_(static_cast<char*>(const_cast<void*>(reads(target).first))),
        layout_(TensorLayout::of(target)),
        pick_(std::move(pick)) {}

  // The indices may be overwritten or freed before anybody asks, so the stream copies them as it passes.
  void copy_indices(const runtime::Stream& stream, std::vector<at::Tensor> indices) {
    const KernelScope scope;
    for (at::Tensor& index : indices) {
      if (index.defined()) index = index.is_cpu() ? alias_of(index).clone() : alias_of(index);
    }
    *indices_ = std::move(indices);
    stream.queue().submit(runtime::make_task([indices = indices_] {
      const KernelScope scope;
      for (at::Tensor& index : *indices) {
        if (index.defined()) index = index.to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
      }
    }));
    copied_ = stream.queue().fence(false);
  }

 private:
  bool compute(std::vector<Run>& runs) override {
    if (!copied_) return false;
    copied_->wait();
    const KernelScope scope;
    at::Tensor offsets;
    try {
      offsets = std::get<0>(picked_offsets().flatten().sort());
    } catch (const c10::Error&) {
      // The indices are invalid, which the launch itself will report.
      return true;
    }
    const auto item = static_cast<int64_t>(c10::elementSize(layout_.dtype));
    for (const int64_t offset :
         std::span(static_cast<const int64_t*>(offsets.const_data_ptr()), offsets.numel())) {
      char* const element = first_ + offset * item;
      if (runs.empty() || runs.back().end < element) runs.push_back({element});
      runs.back().end = element + item;
    }
    return true;
  }

  // A dimension at a time, since an expanded tensor takes no memory however large the target is.
  at::Tensor picked_offsets() const {
    at::Tensor offsets = pick_(at::scalar_tensor(0, at::kLong).expand(layout_.sizes), *indices_);
    for (size_t dim = 0; dim < layout_.sizes.size(); ++dim) {
      c10::DimVector along(layout_.sizes.size(), 1);
      along[dim] = layout_.sizes[dim];
      const at::Tensor steps = at::arange(along[dim], at::kLong).mul(layout_.strides[dim]);
      offsets = offsets.add(pick_(steps.view(along).expand(layout_.sizes), *indices_));
    }
    return offsets;
  }

  char* const first_;
  const TensorLayout layout_;
  const Picker pick_;
  const std::shared_ptr<std::vector<at::Tensor>> indices_ = std::make_shared<std::vector<at::Tensor>>();
  std::shared_ptr<runtime::Fence> copied_;
};

}  // namespace

std::shared_ptr<runtime::Selection> select_elements(const runtime::Stream& stream, const at::Tensor& target,
                                                    std::vector<at::Tensor> indices, Picker pick) {
  if (!runtime::Runtime::settings().sanitize) return nullptr;
  auto selection = std::make_shared<PickedElements>(target, std::move(pick));
  // A dry run's indices may be made up, so like a graph's they stay unknown.
  if (stream.capture() == nullptr && !is_dry_run()) selection->copy_indices(stream, std::move(indices));
  return selection;
}

}  // namespace anypu::npu
